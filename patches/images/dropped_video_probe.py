"""The probe of dropped-video."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.steps.judge import step_error


def cases() -> Iterator[Case]:
    yield case(step_error, "qwen2_5_vl", "v v", "GRPO", "messages")
