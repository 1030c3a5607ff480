"""The probe of video-positions."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.references import index_error
from vlfix._lab.samples import ClipGrid, Layout

_CLIPS: tuple[Layout, ...] = ([2, ClipGrid(5, 1, 2, 0.75), 2], [1, ClipGrid(4, 2, 1, 0.25), ClipGrid(2, 2, 2, 3.0), 1])


def _clips(family: str) -> float:
    return index_error(family, *_CLIPS)


def cases() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_clips, family)
