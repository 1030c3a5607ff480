"""The probe of image-positions."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.references import index_error
from vlfix._lab.samples import Layout, Picture

_PICTURES: tuple[Layout, ...] = ([3, Picture(2, 3), 1, Picture(3, 1), 2], [4], [Picture(), 2])


def _pictures(family: str) -> float:
    return index_error(family, *_PICTURES)


def cases() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_pictures, family)
