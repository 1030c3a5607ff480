"""The probe of token-type-shift."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import TAKES_IMAGE_LISTS
from vlfix._lab.steps.written import loss_error


def cases() -> Iterator[Case]:
    if TAKES_IMAGE_LISTS:  # earlier releases pass no token types at all, which is missing-token-types
        yield case(loss_error, "gemma3", name="loss")
