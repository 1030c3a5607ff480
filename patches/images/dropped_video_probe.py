"""The probe of dropped-video."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.steps.judge import step_error
from vlfix._lab.training import has_trl


def cases() -> Iterator[Case]:
    if has_trl(">=0.25"):
        yield case(step_error, "qwen2_5_vl", "v v", "GRPO", "messages")
