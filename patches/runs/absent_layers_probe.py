"""The probe of absent-layers. It uses the stand-in that starts FSDP on a CPU."""

import functools
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import TAKES_IMAGE_LISTS
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.mixed_ranks import step_error, whole_weights


def _adapters_under_fsdp1(family: str) -> float:
    settings = functools.partial(sharding.arguments, "fsdp1")
    return step_error(family, id, whole_weights, settings, rows="s s s s", is_lora=True)


def cases() -> Iterator[Case]:
    if TAKES_IMAGE_LISTS:
        yield case(_adapters_under_fsdp1, "llava")
