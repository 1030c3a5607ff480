"""What a probe yields, and the measures that probes share."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from vlfix._seams.upstream import Tensor

Batch: TypeAlias = dict[str, Any]

TOLERANCE = 1e-3


class Unavailable(Exception):
    """The case cannot run on this stack. It counts as not run, never as passed."""


@dataclass(frozen=True)
class Case:
    name: str
    measure: Callable[[], Any]
    """Returns the distance from the reference; 0 is exact."""
    tolerance: float = TOLERANCE
    subject: str = ""
    """Its first argument, which is the family wherever a case has one."""


def forget_the_last_precision() -> None:
    """On transformers 4.x, a trainer leaves its precision in the environment, where the next one reads it."""
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def case(measure: Callable[..., object], *arguments: object, name: str = "", tolerance: float = TOLERANCE) -> Case:
    name = " ".join([name or measure.__name__.strip("_").replace("_", "-"), *map(str, arguments)])
    return Case(name, functools.partial(measure, *arguments), tolerance, str(arguments[0]))


def as_distance(value: Any) -> float:
    """Returns it as a float, with infinity for NaN. Python's `max` would drop a NaN that is not its first value."""
    return math.inf if math.isnan(distance := float(value)) else distance


def gap(found: Tensor, right: Tensor) -> float:
    if found.shape != right.shape:
        raise ValueError(f"got shape {list(found.shape)}, not {list(right.shape)}")
    return as_distance((found.detach().double().cpu() - right.detach().double().cpu()).abs().max())


def relative_gap(found: Tensor, right: Tensor) -> float:
    return as_distance((found - right).norm() / right.norm())


def refusal(action: Callable[[], object], *words: str) -> float:
    """Returns 0 when the action raises an error that holds these words, and 1 when it goes through."""
    # Other errors escape.
    try:
        action()
    except (ValueError, RuntimeError) as error:
        if all(word in str(error) for word in words):
            return 0
        raise
    return 1
