"""Finds the media in a dataset, without running any of the user's code more often than TRL does."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from vlfix._seams.trainers.columns import first_medium
from vlfix._seams.trainers.offline import CONVERSATIONS, conversations_in
from vlfix._seams.trainers.rows import Row
from vlfix._seams.trainers.samples import KINDS, Sample, source_of

VIDEO_COLUMNS = ("videos", "video")
_MAY_HOLD_MEDIA = re.compile("image|video|audio|url|path|base64|json", re.IGNORECASE)
_ROWS_OF_OTHER_COLUMNS = 1000


def inline_media(turns: Any) -> list[dict[str, Any]]:
    """Returns the parts that hold a medium, and do not only mark its place."""
    parts = [(kind, part) for kind in KINDS for part in Sample(turns).media(kind)]
    return [part for kind, part in parts if part.get(kind) is not None or source_of(part) is not None]


def has_inline_media(row: Row) -> bool:
    return any(map(inline_media, conversations_in(row).values()))


def is_a_stream(dataset: object) -> bool:
    return any(cls.__module__ == "datasets.iterable_dataset" for cls in type(dataset).__mro__)


def _is_stored(dataset: Any) -> bool:
    return type(dataset).__name__ == "Dataset" and getattr(dataset, "format", {}).get("type", "custom") != "custom"


def each_of(datasets: Any) -> list[Any]:
    """Takes an `eval_dataset`, which may be a dict of several."""
    return [each for each in (datasets.values() if isinstance(datasets, dict) else [datasets]) if each is not None]


def telling_rows(dataset: Any) -> Iterator[Row]:
    """Yields, for each column of a stored dataset, the first row in which it holds media."""
    for name in dataset.column_names if _is_stored(dataset) else ():
        cells = iter(dataset.with_format(None).select_columns([name]))
        if name in CONVERSATIONS:
            found: Iterator[bool] = map(
                has_inline_media, cells if _MAY_HOLD_MEDIA.search(repr(dataset.features[name])) else ()
            )
        else:
            limit = None if name in VIDEO_COLUMNS else 1 if name in ("image", "images") else _ROWS_OF_OTHER_COLUMNS
            found = (bool(first_medium(cell[name])) for cell in itertools.islice(cells, limit))
        if (number := next(itertools.compress(itertools.count(), found), None)) is not None:
            yield dataset.with_format(None)[number]


def with_a_look_at_the_first_row(dataset: Any, look: Callable[[Row], Row]) -> Any:
    """Returns a copy whose next reader gets its first row through `look`. After that it is like the original."""
    cls, watched = type(dataset), copy.copy(dataset)

    def read_once(self: Any) -> Iterator[Row]:
        self.__class__ = cls
        rows = iter(self)
        return itertools.chain(map(look, itertools.islice(rows, 1)), rows)

    watched.__class__ = type(cls.__name__, (cls,), {"__iter__": read_once})
    return watched
