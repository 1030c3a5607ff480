"""The probe of left-padding."""

from collections.abc import Iterator

import torch
import transformers

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import FIRST_WORD, PAD, text_settings
from vlfix._lab.models import Hardware, build, logits, randomise_weights
from vlfix._lab.steps.batches import batch_error


def _padded_text(family: str, rows: int) -> float:
    if family == "lfm2":
        config = transformers.Lfm2Config(**text_settings(layer_types=["conv", "full_attention"]))
        model = randomise_weights(transformers.Lfm2ForCausalLM(config)).to(Hardware.device)
    else:
        model = build(family)
    ids = torch.tensor([[PAD, PAD, *range(FIRST_WORD, FIRST_WORD + 5)]] * rows)
    right = logits(model.eval(), {"input_ids": ids[:, 2:]})
    return gap(logits(model, {"input_ids": ids, "attention_mask": (ids != PAD).long()})[:, 2:], right)


def cases() -> Iterator[Case]:
    for family in present("lfm2", "qwen3_5"):
        for rows in (1, 2):
            yield case(_padded_text, family, rows)
    for family in present("mistral_large4"):
        yield case(batch_error, family, "s w")
