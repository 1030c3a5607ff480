"""The probe of fused-head."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.steps.judge import step_error
from vlfix._lab.training import has_trl


def cases() -> Iterator[Case]:
    if has_trl(">=1.15"):
        yield case(step_error, "cohere2_vision", "s s")
        yield case(step_error, "llama4", "s s")
