"""The probe of packed-overlays."""

from collections.abc import Iterator

import torch

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.case import Case, case, gap
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, packed, samples


def _two_in_a_row(family: str) -> float:
    rows = samples(family, [1, ImageGrid(), 6], [5, ImageGrid(), 2])
    right = torch.cat([logits(build(family), row.inputs) for row in rows], 1)
    return gap(logits(build(family), packed(rows, 1)), right)


def cases() -> Iterator[Case]:
    if is_loaded_within("transformers", ">=5"):
        yield case(_two_in_a_row, "gemma3")
