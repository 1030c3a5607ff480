"""The probe of zero-accumulation. It uses the stand-in that starts DeepSpeed on a CPU."""

import importlib.util
from collections.abc import Iterator

from vlfix._lab.case import Case, case


def _settings() -> dict[str, object]:
    from vlfix._lab.stand_ins import sharding

    return sharding.arguments("zero2") | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def _two_micro_batches(family: str) -> float:
    from vlfix._lab.steps.mixed_ranks import step_error, whole_weights

    return step_error(family, id, whole_weights, _settings, rows="s w t s")


def cases() -> Iterator[Case]:
    if all(map(importlib.util.find_spec, ("deepspeed", "trl"))):
        yield case(_two_micro_batches, "qwen2_5_vl")
