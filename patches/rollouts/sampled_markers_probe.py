"""The probe of sampled-markers."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import FIRST_WORD, IMAGE, OPEN
from vlfix._lab.steps.written import WrittenStep


def _favoured(family: str, marker: str) -> float:
    suppressing = {"suppress_tokens": [FIRST_WORD + 95]}
    token = {"placeholder": IMAGE, "opening": OPEN}[marker]
    return (
        WrittenStep(family, favourite=token, max_completion_length=2, generation_kwargs=suppressing).run().loss_error()
    )


def cases() -> Iterator[Case]:
    yield case(_favoured, "qwen2_5_vl", "placeholder")
    yield case(_favoured, "qwen2_5_vl", "opening")
