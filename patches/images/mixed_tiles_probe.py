"""The probe of mixed-tiles."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.steps.alone import checked_reference
from vlfix._lab.steps.plan import Plan


def _two_of_a_size(family: str) -> float:
    plan = Plan(family, ["w", "w"])
    tile = checked_reference(plan).processor.image_processor
    images = [plan.media(row)[0]["image"] for row in (0, 1)]
    alone = [tile([[image]], return_tensors="pt")["pixel_values"] for image in images]
    return gap(tile([[image] for image in images], return_tensors="pt")["pixel_values"], torch.cat(alone))


def cases() -> Iterator[Case]:
    for family in present("lfm2_vl"):
        yield case(_two_of_a_size, family)
