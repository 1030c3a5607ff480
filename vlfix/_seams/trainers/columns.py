"""Which of a dataset's columns hold images, videos or sound, whatever they are called."""

import contextlib
import inspect
import io
import os
import re
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from vlfix._engine.wrappers import stock_function
from vlfix._seams.upstream import Trainer

_SUFFIXES = {
    "image": "png|jpe?g|webp|bmp|gif|tiff?|avif|heic",
    "video": "mp4|avi|mov|mkv|webm",
    "audio": "wav|mp3|flac|ogg",
}
_FILES = {kind: re.compile(rf"\S.*\.({ends})(\?\S*)?", re.IGNORECASE) for kind, ends in _SUFFIXES.items()}
# The last two are how a PNG and a JPEG begin in base64.
_EMBEDDED = {"image": ("data:image/", "iVBORw0KGgo", "/9j/"), "video": ("data:video/",), "audio": ("data:audio/",)}
_DECODERS = {"VideoDecoder": "video", "VideoReader": "video", "AudioDecoder": "audio"}
_LONGEST_PATH = 2048
_SMALLEST_SIDE = 8


def _kind_of_bytes(data: bytes) -> str | None:
    from PIL import Image

    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(io.BytesIO(data)):
        return "image"
    return "video" if data[4:8] == b"ftyp" or data[:4] == b"\x1a\x45\xdf\xa3" else None  # MP4, and Matroska


def _shape_of(cell: object) -> tuple[int, ...]:
    """Returns the shape of an array, or of the nested lists that Arrow gives back for one."""
    if isinstance(cell, list) and cell and isinstance(cell[0], list | int | float):
        return len(cell), *_shape_of(cell[0])
    return tuple(getattr(cell, "shape", ()))


def _kind_of_array(shape: tuple[int, ...]) -> str | None:
    frame = sorted(shape[-3:])
    is_rgb = len(frame) == 3 and frame[0] == 3 and frame[1] >= _SMALLEST_SIDE and shape[-2] != 3
    return {3: "image", 4: "video"}.get(len(shape)) if is_rgb else None


def first_medium(cell: object) -> tuple[str, Any] | None:
    """Returns the kind and the value of the first image, video or sound in a cell, in any form that datasets give."""
    kind: str | None = None
    inner: Iterable[Any] = ()
    if isinstance(cell, str | os.PathLike):
        text = os.fspath(cell)
        kind = next((kind for kind, starts in _EMBEDDED.items() if text.startswith(starts)), None)
        if not kind and len(text) <= _LONGEST_PATH:
            kind = next((kind for kind, pattern in _FILES.items() if pattern.fullmatch(text)), None)
    elif isinstance(cell, bytes):
        kind = _kind_of_bytes(cell)
    elif hasattr(cell, "getbands"):
        kind = "image"
    elif isinstance(cell, Mapping):
        kind, inner = "audio" if {"array", "sampling_rate"} <= cell.keys() else None, cell.values()
    else:
        kind = _DECODERS.get(type(cell).__name__) or _kind_of_array(_shape_of(cell))
        inner = cell[:4] if isinstance(cell, list | tuple) else ()
    return (kind, cell) if kind else next(filter(None, map(first_medium, inner)), None)


def is_a_path(value: object) -> bool:
    """Says whether a medium is only the name of a file."""
    is_embedded = isinstance(value, str) and any(map(value.startswith, _EMBEDDED.values()))
    return isinstance(value, str | os.PathLike) and not is_embedded


def _strings_in(code: CodeType) -> set[str]:
    found = set()
    for value in code.co_consts:
        inner = value if isinstance(value, tuple | frozenset) else [value]
        found |= _strings_in(value) if isinstance(value, CodeType) else {text for text in inner if type(text) is str}
    return found


def names_in(function: object) -> set[str]:
    """Returns the parameters of a callable, and the strings in its code, since `**kwargs` are read by those."""
    function = stock_function(getattr(function, "func", function))
    function = function if inspect.isroutine(function) else stock_function(type(function).__call__)
    if (code := getattr(function, "__code__", None)) is None:
        return set()
    return {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *_strings_in(code)}


def named_by_the_rewards(trainer: Trainer) -> set[str]:
    return {name for function in getattr(trainer, "reward_funcs", None) or () for name in names_in(function)}
