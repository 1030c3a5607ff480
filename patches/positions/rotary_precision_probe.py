"""The probe of rotary-precision."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import MAIN, present
from vlfix._lab.models import build
from vlfix._seams.upstream import Module, Tensor


def frequencies(model: Module) -> Tensor:
    return torch.cat([value.flatten().double() for name, value in model.named_buffers() if name.endswith("inv_freq")])


def _cast(family: str, dtype: str) -> float:
    """Returns the error in the angle, in radians, at position 1,000."""
    model = build(family)
    right = frequencies(model)
    return 1000 * gap(frequencies(model.to(getattr(torch, dtype))), right)


def cases() -> Iterator[Case]:
    for family in present(*MAIN):
        yield case(_cast, family, "bfloat16")
    yield case(_cast, "qwen2_vl", "float16")
