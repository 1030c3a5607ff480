"""Judges one row: which of its columns hold media that the model was not shown, and whether that can be meant."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vlfix._seams.trainers.columns import first_medium, is_a_path
from vlfix._seams.trainers.rows import Row, has_image_column
from vlfix._seams.trainers.samples import Sample, source_of

_IMAGE = "(?:image|img|picture|pic|photo)s?"
_MEDIA_NAME = re.compile(f"{_IMAGE}|frame|screenshot|video|clip|audio|media|png|jpe?g|path", re.IGNORECASE)
_MASK_NAME = re.compile("mask|segment|label|depth", re.IGNORECASE)
_PLACES = {"a": 1, "b": 2, "c": 3, "d": 4, "first": 1, "second": 2, "third": 3, "left": 1, "right": 2}
_PLACE = rf"(\d\d?|{'|'.join(_PLACES)})"
_ONE_OF_SEVERAL = re.compile(
    f"{_IMAGE}(?:_path|_url)?[ _-]?{_PLACE}(?:_path|_url)?|{_PLACE}[ _-]{_IMAGE}", re.IGNORECASE
)


@dataclass(frozen=True)
class Unseen:
    column: str
    kind: str
    is_certain: bool
    """Unless some code reads the column, the run is wrong. Otherwise the column may be a mere record."""
    is_awaited: bool = False
    """The prompt has a place for it, so the run is wrong whoever reads the column."""


def _place_of(name: str) -> int | None:
    """Returns which of a row's images a column such as `image_2` or `image_b` says that it holds."""
    if not (match := _ONE_OF_SEVERAL.fullmatch(name)):
        return None
    word = (match[1] or match[2]).lower()
    return _PLACES.get(word) or int(word)


def _is_among(value: object, images: list[object]) -> bool:
    return any(type(value) is not list and not hasattr(value, "shape") and (value == image) is True for image in images)


def _beside_images(row: Row, name: str, value: object, shown: list[object]) -> bool | None:
    """Says whether it is certainly one more image for the model. None for a path, a mask or a copy."""
    counts_from_zero = 0 in map(_place_of, row)
    is_further = (place := _place_of(name)) is not None and place + counts_from_zero > len(shown)
    is_a_mask = _MASK_NAME.search(name) or getattr(value, "mode", "RGB") in ("1", "L", "P")
    if not is_further and (is_a_path(value) or is_a_mask or (place is not None and len(shown) > 1)):
        return None
    return None if _is_among(value, shown) else is_further


def _alone(row: Row, name: str, kind: str, value: Any) -> bool | None:
    """Does the same for a row whose prompt shows nothing."""
    if kind == "image" and has_image_column(row) and (is_a_path(value) or _MASK_NAME.search(name)):
        return None  # the image column is in use, and this row is meant to have none
    is_a_guess = (is_a_path(value) and not os.path.isfile(value)) or hasattr(value, "shape") or type(value) is list
    return not is_a_guess or bool(_MEDIA_NAME.search(name))


def unseen_in(row: Row, sample: Sample, taken: set[str]) -> Iterator[Unseen]:
    """Yields the row's columns of media that its sample lacks. `taken` are those that are known to be in use."""
    sources = list(map(source_of, sample.media("image"))) if isinstance(sample.prompt, list) else list(sample.images)
    shown = [source for source in sources if source is not None]
    for name, cell in row.items():
        if name in taken or not (found := first_medium(cell)):
            continue
        kind, value = found
        if kind == "image" and len(shown) < len(sources):
            yield Unseen(name, kind, is_certain=True, is_awaited=True)
            continue
        if not shown and not sample.kinds:
            is_certain = _alone(row, name, kind, value)
        elif kind == "image":
            is_certain = _beside_images(row, name, value, shown) if shown else None
        else:  # the images may be its frames, or its spectrogram
            is_certain = None if sample.media(kind) else False
        if is_certain is not None:
            yield Unseen(name, kind, is_certain)
