"""Says of each of a row's columns of media what would show that the model was meant to see it, and did not."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from vlfix._seams.trainers.columns import KIND_IN, is_a_path, media_in_cell
from vlfix._seams.trainers.rows import CONVERSATIONS, Row, has_image_column, images_of, is_a_conversation
from vlfix._seams.trainers.samples import kind_of, parts_of

ALONE = "alone"
"""The row is blind unless a tower runs."""
FURTHER = "further"
"""It is numbered as the next of the row's images, as in `image_2`."""
BESIDE = "beside"
"""The row has images in the usual places, so a tower runs anyway. This may be a mere record."""
PLACE = "place"
"""A message has a part for this kind of medium, filled or not."""
_NUMBERED = re.compile(r"image[ _-]?(\d\d?)|image[ _-]([a-z])")


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    role: str


def _number_of(name: str) -> int | None:
    match = _NUMBERED.fullmatch(name)
    return match and (int(match[1]) if match[1] else 1 + ord(match[2]) - ord("a"))


def _is_among(value: object, images: list[object]) -> bool:
    return any(type(value) is not list and not hasattr(value, "shape") and (value == image) is True for image in images)


def _role_beside(shown: list[Any], row: Row, name: str, value: object) -> str | None:
    """Returns None for a path, a mask or a copy."""
    counts_from_zero, number = 0 in map(_number_of, row), _number_of(name)
    is_further = number is not None and number + counts_from_zero > len(shown)
    is_a_record = is_a_path(value) or getattr(value, "mode", "RGB") in ("1", "L", "P") or (number and len(shown) > 1)
    return None if (is_a_record and not is_further) or _is_among(value, shown) else FURTHER if is_further else BESIDE


def columns_of_media(row: Row, settled: Collection[str] = ()) -> Iterator[Column]:
    """Yields the row's columns of media, but for those whose names are `settled`."""
    turns = [name for name, cell in row.items() if isinstance(cell, list) and cell and is_a_conversation(cell)]
    kinds = {kind for name in turns for part in parts_of(row[name]) if (kind := kind_of(part))}
    yield from (Column("", kind, PLACE) for kind in sorted(kinds))
    for name, cell in [(name, cell) for name, cell in row.items() if name not in settled]:
        is_text = name in CONVERSATIONS and name not in turns
        for kind, value in () if is_text else media_in_cell(name, cell):
            role: str | None = ALONE
            if kind != "audio" and name not in turns and name != ("images" if "images" in row else "image"):
                inline = [
                    each
                    for turns_column in turns
                    for of, each in media_in_cell(turns_column, row[turns_column])
                    if of != "audio"
                ]
                if shown := [*images_of(row), *inline]:
                    is_of_videos = KIND_IN.get(name) == "video"
                    role = BESIDE if is_of_videos else _role_beside(shown, row, name, value)
                elif kind == "image" and has_image_column(row) and is_a_path(value):
                    role = None  # the image column is in use, and this row is meant to have none
            yield from [Column(name, kind, role)] if role else ()
