"""The probe of stored-rows."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.steps.stored import stored_error


def cases() -> Iterator[Case]:
    for form in ("parts with no slot", "a path in the prompt"):
        yield case(stored_error, "llava", form)
