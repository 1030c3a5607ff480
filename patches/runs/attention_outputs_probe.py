"""The probe of attention-outputs."""

import types
from collections.abc import Iterator
from typing import Any

from vlfix._lab.case import Case, case, gap, relative_gap
from vlfix._lab.families import present
from vlfix._lab.models import backward, build, enable_checkpointing, logits
from vlfix._lab.samples import ImageGrid, sample


def _two_values(self: Any, *args: Any, **kwargs: Any) -> object:
    return type(self).forward(self, *args, **kwargs)[:2]


def _replaced_attention(family: str) -> float:
    """Measures the model against the same one with its own attention."""
    inputs, plain, model = sample(family, [2, ImageGrid(), 3]).inputs, build(family), build(family)
    enable_checkpointing(model)
    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            module.forward = types.MethodType(_two_values, module)
    found, right = logits(model, inputs), logits(plain, inputs)
    return max(gap(found, right), relative_gap(backward(model, found), backward(plain, right)))


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "qwen2_5_vl"):
        yield case(_replaced_attention, family)
