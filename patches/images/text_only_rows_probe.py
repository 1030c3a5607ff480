"""The probe of text-only-rows."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import TAKES_IMAGE_LISTS
from vlfix._lab.steps.written import loss_error


def cases() -> Iterator[Case]:
    if TAKES_IMAGE_LISTS:
        yield case(loss_error, "qwen2_5_vl", (1, None, 1, 1), name="loss")
        yield case(loss_error, "qwen2_5_vl", (1, 0, 1, 1), 1, name="loss")
        yield case(loss_error, "idefics3", (0, 0, 0, 0), name="loss")
        yield case(loss_error, "idefics3", (0, 1, 2, 0), name="loss")
