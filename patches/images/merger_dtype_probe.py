"""The probe of merger-dtype."""

from collections.abc import Iterator

import torch

from vlfix._lab import outside
from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families import TILED, present
from vlfix._lab.models import Hardware, build, logits
from vlfix._lab.samples import ImageGrid, sample


def _mixed_precision(family: str) -> float:
    model, batch = build(family), sample(family, [1, ImageGrid(), 2]).inputs
    with torch.autocast(Hardware.device, torch.bfloat16):
        found = logits(model, batch)
    return relative_gap(found.float(), logits(model, batch))


def cases() -> Iterator[Case]:
    for family in [*present(*TILED), outside.FAMILY]:
        yield case(_mixed_precision, family, tolerance=0.1)
