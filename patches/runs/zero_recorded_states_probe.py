"""The probe of zero-recorded-states. It uses the stand-in that starts DeepSpeed on a CPU."""

import functools
import importlib.util
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present


def _with_reentrant_checkpointing(family: str) -> float:
    from vlfix._lab.stand_ins import sharding
    from vlfix._lab.steps.mixed_ranks import step_error, whole_weights

    settings = functools.partial(sharding.arguments, "zero3")
    return step_error(family, id, whole_weights, settings, rows="s s s s", is_reentrant=True)


def cases() -> Iterator[Case]:
    for family in present("llava_onevision") if all(map(importlib.util.find_spec, ("deepspeed", "trl"))) else ():
        yield case(_with_reentrant_checkpointing, family)
