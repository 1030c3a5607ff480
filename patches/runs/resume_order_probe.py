"""The probe of resume-order."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.resuming import resume_error, trainer_in


def _in_the_second_epoch(family: str) -> float:
    settings = {"max_steps": 4, "save_steps": 3, "shuffle_dataset": True}
    return resume_error(lambda folder: trainer_in(folder, family, "new", **settings), 3)


def cases() -> Iterator[Case]:
    yield case(_in_the_second_epoch, "llava")
