"""Finds the media in a dataset, without running any of the user's code more often than TRL does."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from vlfix._seams.trainers.columns import inline_media
from vlfix._seams.trainers.offline import conversations_in
from vlfix._seams.trainers.rows import Row

VIDEO_COLUMNS = ("videos", "video")


def has_inline_media(row: Row) -> bool:
    return any(map(inline_media, conversations_in(row).values()))


def each_of(datasets: Any) -> list[Any]:
    """Takes an `eval_dataset`, which may be a dict of several."""
    return [each for each in (datasets.values() if isinstance(datasets, dict) else [datasets]) if each is not None]


def with_a_look_at_the_first_row(dataset: Any, look: Callable[[Row], Row]) -> Any:
    """Returns a copy whose next reader gets its first row through `look`. After that it is like the original."""
    cls, watched = type(dataset), copy.copy(dataset)

    def read_once(self: Any) -> Iterator[Row]:
        self.__class__ = cls
        rows = iter(self)
        return itertools.chain(map(look, itertools.islice(rows, 1)), rows)

    watched.__class__ = type(cls.__name__, (cls,), {"__iter__": read_once})
    return watched
