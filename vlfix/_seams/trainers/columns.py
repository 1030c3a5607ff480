"""Which of a dataset's columns hold pictures or videos, whatever they are called."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

_PICTURE_FILE = re.compile(r"\S.*\.(png|jpe?g|webp|bmp|gif|tiff?)", re.IGNORECASE)
_VIDEO_FILE = re.compile(r"\S.*\.(mp4|avi|mov|mkv|webm)", re.IGNORECASE)


def media_in(cell: Any) -> str | None:
    """Whether a cell holds "pictures" or "videos", in any of the forms that datasets give them."""
    if isinstance(cell, list | tuple):
        return media_in(cell[0]) if cell else None
    if isinstance(cell, Mapping):
        return (media_in(cell.get("path")) or "pictures") if cell.keys() == {"bytes", "path"} else None
    if isinstance(cell, str):
        return "pictures" if _PICTURE_FILE.fullmatch(cell) else "videos" if _VIDEO_FILE.fullmatch(cell) else None
    if type(cell).__module__.startswith("PIL."):
        return "pictures"
    if type(cell).__name__ in ("VideoDecoder", "VideoReader"):
        return "videos"
    shape = getattr(cell, "shape", ())
    return {3: "pictures", 4: "videos"}.get(len(shape)) if 3 in (*shape[-3:-2], *shape[-1:]) else None


def named_by_the_rewards(trainer: Any) -> set[str]:
    functions = [function for function in getattr(trainer, "reward_funcs", ()) if inspect.isroutine(function)]
    return {name for function in functions for name in inspect.signature(function).parameters}
