"""The probe of assistant-mask."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.steps.answers import mask_error


def cases() -> Iterator[Case]:
    for family in (
        present("llava", "qwen2_5_vl", "gemma3", "smolvlm", "internvl", "idefics2") if RELEASE >= (4, 53) else ()
    ):
        yield case(mask_error, family)
