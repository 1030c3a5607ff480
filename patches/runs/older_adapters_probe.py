"""The probe of older-adapters."""

import tempfile
from collections.abc import Iterator

from safetensors.torch import load_file, save_file

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import build, logits, randomise_weights
from vlfix._lab.samples import two_prompts


def _under_the_other_names(name: str, family: str) -> str:
    """Swaps the names of 4.51 and of 4.52, whichever this release has."""
    old = "model.model.layers" if family.startswith("qwen") else "model.language_model.model.layers"
    new = "model.model.language_model.layers"
    return name.replace(new, old) if new in name else name.replace(old, new)


def _saved_elsewhere(family: str) -> float:
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    tuned, inputs = randomise_weights(peft.get_peft_model(build(family), config)), two_prompts(family)[0].inputs
    with tempfile.TemporaryDirectory() as folder:
        tuned.save_pretrained(folder)
        right = logits(peft.PeftModel.from_pretrained(build(family), folder), inputs)
        weights = load_file(path := f"{folder}/adapter_model.safetensors")
        save_file({_under_the_other_names(name, family): value.clone() for name, value in weights.items()}, path)
        return gap(logits(peft.PeftModel.from_pretrained(build(family), folder), inputs), right)


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "llava"):
        yield case(_saved_elsewhere, family)
