"""The probe of router-precision."""

import dataclasses
from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import FIRST_WORD
from vlfix._lab.models import Hardware, logits
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.hints import HINTS

_ROUNDING = 0.05


def _under_autocast(family: str) -> float:
    """Each token goes to every expert, so that rounding cannot change its choice."""
    hints = dataclasses.replace(HINTS[family], config=HINTS[family].config | {"text.num_experts_per_tok": 4})
    model, batch = tiny(family, hints)[0].to(Hardware.device), {"input_ids": torch.arange(FIRST_WORD, 40)[None]}
    with torch.no_grad():
        right = logits(model, batch)
        with torch.autocast(Hardware.device, torch.bfloat16):
            return relative_gap(logits(model, batch).float(), right)


def cases() -> Iterator[Case]:
    for family in present("qwen3_vl_moe"):
        yield case(_under_autocast, family, tolerance=_ROUNDING)
