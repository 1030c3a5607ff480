"""The probe of packed-cache."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.models import build, logits
from vlfix._lab.samples import packed, two_prompts


def _with_the_default_cache(family: str) -> float:
    model, rows = build(family), two_prompts(family)
    right = torch.cat([logits(model, row.inputs) for row in rows], 1)
    return gap(logits(model, packed(rows, position_rows=1), use_cache=None), right)


def cases() -> Iterator[Case]:
    if RELEASE >= (4, 54):  # earlier releases keep no pack apart without flash attention
        yield case(_with_the_default_cache, "llava")
