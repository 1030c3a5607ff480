"""The probe of image-positions."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.references import index_error
from vlfix._lab.samples import ImageGrid, Layout

_IMAGES: tuple[Layout, ...] = ([3, ImageGrid(2, 3), 1, ImageGrid(3, 1), 2], [4], [ImageGrid(), 2])


def _images(family: str) -> float:
    return index_error(family, *_IMAGES)


def cases() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_images, family)
