"""The probe of zero-experts. It uses the stand-in that starts DeepSpeed on a CPU."""

import dataclasses
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.hints import HINTS


def _with_many_experts(family: str) -> tuple[Any, Any]:
    hints = HINTS[family]
    return tiny(family, dataclasses.replace(hints, config=hints.config | {"text.num_experts": 32}))


def _settings() -> dict[str, object]:
    """A decode step has few tokens, and so leaves some experts unused."""
    from vlfix._lab.stand_ins import sharding

    return sharding.arguments("zero3") | {"ds3_gather_for_generation": False}


def _unequal_use_of_experts(family: str) -> float:
    from vlfix._lab.steps.mixed_ranks import step_error, whole_weights

    return step_error(
        family, id, whole_weights, _settings, rows="s w t s", maker=functools.partial(_with_many_experts, family)
    )


def cases() -> Iterator[Case]:
    for family in present("qwen3_vl_moe") if all(map(importlib.util.find_spec, ("deepspeed", "trl"))) else ():
        yield case(_unequal_use_of_experts, family)
