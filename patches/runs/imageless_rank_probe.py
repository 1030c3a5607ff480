"""The probe of imageless-rank. It uses the stand-in that starts FSDP on a CPU."""

import functools
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import TAKES_IMAGE_LISTS
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.mixed_ranks import step_error, whole_weights


def _two_ranks(family: str) -> float:
    return step_error(family, id, whole_weights, functools.partial(sharding.arguments, "fsdp1"), rows="s w - -")


def cases() -> Iterator[Case]:
    if TAKES_IMAGE_LISTS:
        yield case(_two_ranks, "qwen2_5_vl")
