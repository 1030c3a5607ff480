"""The probe of adapter-conversion."""

import copy
import tempfile
from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.shrinking import randomise, tiny


def loading_error(family: str) -> float:
    import peft
    import torch

    model, ids = tiny(family)[0], torch.arange(8)[None]
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with tempfile.TemporaryDirectory() as folder:
        randomise(tuned, only="lora_").save_pretrained(folder)
        model.load_adapter(folder)
    return gap(model(input_ids=ids).logits, tuned(input_ids=ids).logits)


def cases() -> Iterator[Case]:
    for family in ("qwen2_5_vl", "qwen3_vl_moe") if RELEASE >= (5, 1) else ():
        yield case(loading_error, family)
