"""The probe of inline-pictures."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.judge import step_error


def cases() -> Iterator[Case]:
    yield case(step_error, "llava", "s w", "GRPO", "rollout_func" if has_trl(">=1.0") else "messages")
    if has_trl(">=0.24"):
        yield case(step_error, "llava", "s w", "RLOO", "messages")
