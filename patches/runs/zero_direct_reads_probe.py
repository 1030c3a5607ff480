"""The probe of zero-direct-reads. It uses the stand-in that starts DeepSpeed on a CPU."""

import importlib.util
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.mixed_ranks import step_error, whole_weights


def _settings() -> dict[str, object]:
    return sharding.arguments("zero3") | {"ds3_gather_for_generation": False, "gradient_checkpointing": False}


def _without_gathering(family: str) -> float:
    return step_error(family, id, whole_weights, _settings, rows="s s s s", is_lora=True)


def cases() -> Iterator[Case]:
    for family in present("qwen3_5", "llava_onevision") if importlib.util.find_spec("deepspeed") else ():
        yield case(_without_gathering, family)
