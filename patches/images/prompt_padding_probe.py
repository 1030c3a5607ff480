"""The probe of prompt-padding."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.judge import step_error


def cases() -> Iterator[Case]:
    for family, rows in (("aya_vision", "- -"), ("gemma4", "s w")):
        if present(family) and has_trl(">=0.29.1"):
            yield case(step_error, family, rows)
