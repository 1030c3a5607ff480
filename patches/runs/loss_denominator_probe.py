"""The probe of loss-denominator."""

from collections.abc import Iterator
from typing import Any

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.formula import gradient_error

_SETTINGS: dict[str, dict[str, Any]] = {
    "two-steps-a-rollout": {"per_device_train_batch_size": 4, "steps_per_generation": 2},
    "truncated": {"mask_truncated_completions": True, "max_completion_length": 4},
}


def _against_the_formula(family: str, settings: str) -> float:
    return gradient_error(family, loss_type="dapo", **_SETTINGS[settings])


def cases() -> Iterator[Case]:
    for settings in _SETTINGS if has_trl(">=0.22") else ():
        yield case(_against_the_formula, "llava", settings)
