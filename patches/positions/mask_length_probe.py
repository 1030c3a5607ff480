"""The probe of mask-length."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, refusal
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.models import build
from vlfix._lab.references import rope_index_of
from vlfix._lab.samples import sample


def _long_mask(family: str) -> float:
    batch = sample(family, [13]).inputs | {"attention_mask": torch.ones(1, 14).long()}
    return refusal(lambda: rope_index_of(build(family), batch), "attention_mask has 14", "input_ids has 13")


def cases() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_long_mask, family)
