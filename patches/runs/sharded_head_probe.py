"""The probe of sharded-head. It uses the stand-in that starts FSDP on a CPU."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.mixed_ranks import step_error, whole_weights


def _settings() -> dict[str, object]:
    """The first micro-batch finds the head still gathered by the rollout, so it takes two."""
    return sharding.arguments("fsdp2") | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def _two_micro_batches(family: str) -> float:
    return step_error(family, id, whole_weights, _settings, rows="s w t s")


def cases() -> Iterator[Case]:
    if has_trl(">=1.4"):
        yield case(_two_micro_batches, "qwen2_5_vl")
