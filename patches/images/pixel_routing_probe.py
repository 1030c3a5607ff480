"""The probe of pixel-routing."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import TAKES_IMAGE_LISTS
from vlfix._lab.steps.written import loss_error


def cases() -> Iterator[Case]:
    if TAKES_IMAGE_LISTS:
        yield case(loss_error, "llava", (2, 1, 3, 1), 4, name="loss")
        yield case(loss_error, "idefics3", (2, 0, 2, 0), name="loss")
