"""Which cells of a row hold images, videos or sound.

A cell in `image`, `video` or `audio`, their plurals, or a message's part is always meant as one. In any other column it
must be one: a decoded medium, its bytes, or a file that exists.
"""

import contextlib
import io
import itertools
import mimetypes
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sized
from typing import Any

from vlfix._seams.trainers.rows import CONVERSATIONS, Row, is_a_conversation
from vlfix._seams.trainers.samples import KINDS, SOURCES, kind_of, parts_of, source_of

KIND_IN = {name: kind for kind in KINDS for name in (kind, f"{kind}s")}
# The last two are how a PNG and a JPEG begin in base64.
_EMBEDDED = {"image": ("data:image/", "iVBORw0KGgo", "/9j/"), "video": ("data:video/",), "audio": ("data:audio/",)}
_FIRST_BYTES = {
    "audio": re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xf2\xf3\xfa\xfb]|....ftypM4A", re.DOTALL),
    "video": re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL),
}
_DECODERS = {"VideoDecoder": "video", "VideoReader": "video", "AudioDecoder": "audio"}
_FIELDS_OF_PARTS = re.compile("image|video|audio|url|path|base64|json", re.IGNORECASE)
_LONGEST_PATH, _SMALLEST_SIDE = 2048, 8
_MOST_CELLS = 1000


def _kind_of_file(file: Any) -> str | None:
    from PIL import Image

    start = file.read(12)
    if kind := next((kind for kind, pattern in _FIRST_BYTES.items() if pattern.match(start)), None):
        return kind
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(file):
        return "image"
    return None


def _kind_of_text(text: str) -> str | None:
    if len(text) <= _LONGEST_PATH and os.path.isfile(text):
        with contextlib.suppress(OSError), open(text, "rb") as file:
            return _kind_of_file(file)
    return next((kind for kind, starts in _EMBEDDED.items() if text.startswith(starts)), None)


def _kind_of_array(array: Any) -> str | None:
    shape = tuple(array.shape)
    frame = sorted(shape[-3:])
    is_rgb = len(frame) == 3 and frame[0] == 3 and frame[1] >= _SMALLEST_SIDE and shape[-2] != 3
    return {3: "image", 4: "video"}.get(len(shape)) if is_rgb and str(array.dtype).endswith("uint8") else None


def first_medium(cell: object) -> tuple[str, Any] | None:
    """Returns the kind and the value of the first image, video or sound in a cell, in any form that datasets give."""
    kind, inner = _DECODERS.get(type(cell).__name__), list[Any]()
    if isinstance(cell, str | os.PathLike):
        kind = _kind_of_text(os.fspath(cell))
    elif isinstance(cell, bytes):
        kind = _kind_of_file(io.BytesIO(cell))
    elif hasattr(cell, "getbands"):
        kind = "image"
    elif isinstance(cell, Mapping):
        kind, inner = "audio" if {"array", "sampling_rate"} <= cell.keys() else None, list(cell.values())
    elif isinstance(cell, list | tuple):
        inner = list(cell[:4])
    elif hasattr(cell, "shape") and hasattr(cell, "dtype"):
        kind = _kind_of_array(cell)
    return (kind, cell) if kind else next(filter(None, map(first_medium, inner)), None)


def is_filled(cell: object, kind: str) -> bool:
    """Says whether a cell that is meant for this kind of medium has one. A flag or a number is none."""
    if isinstance(cell, Mapping):
        return any(is_filled(value, kind) for value in cell.values())
    if isinstance(cell, list | tuple) and cell:
        is_numeric = isinstance(cell[0], float) if kind == "audio" else isinstance(cell[0], list) and bool(cell[0])
        return is_numeric or any(is_filled(each, kind) for each in cell[:4])
    if isinstance(cell, str | bytes | os.PathLike):
        return bool(cell)
    return bool(first_medium(cell)) or (len(shape := getattr(cell, "shape", ())) > 0 and all(shape))


def is_a_path(value: object) -> bool:
    """Says whether a medium is only the name of a file."""
    is_embedded = isinstance(value, str) and any(map(value.startswith, _EMBEDDED.values()))
    return isinstance(value, str | os.PathLike) and not is_embedded


def kind_by_name(cell: object) -> str | None:
    """Returns what a file of this name would usually hold. That is a guess, and no ground for a stop."""
    kind = str(mimetypes.guess_type(cell)[0]).partition("/")[0] if isinstance(cell, str) else None
    return kind if kind in KINDS else None


def inline_media(turns: Any) -> list[dict[str, Any]]:
    """Returns the parts that hold a medium, and do not only mark its place."""
    return [part for part in parts_of(turns) if kind_of(part) and source_of(part) is not None]


def media_in_cell(name: str, cell: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(cell, list) and cell and is_a_conversation(cell):
        yield from ((str(kind_of(part)), source_of(part)) for part in inline_media(cell))
    elif name in KIND_IN:
        yield from [(KIND_IN[name], cell)] if is_filled(cell, KIND_IN[name]) else ()
    elif found := first_medium(cell):
        yield found


def is_a_stream(dataset: object) -> bool:
    import torch

    return isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized)


def is_stored(dataset: Any) -> bool:
    """Says whether its rows can be read without running any of the user's code."""
    return type(dataset).__name__ == "Dataset" and getattr(dataset, "format", {}).get("type", "custom") != "custom"


def undecoded_rows(dataset: Any, numbers: list[int]) -> list[Row]:
    """Leaves sound and video as they are stored, since their decoder may not be installed."""
    stored = [name for name, feature in dataset.features.items() if re.search(r"(Audio|Video)\(", repr(feature))]
    cells = dataset.select_columns(stored).with_format("arrow")[numbers].to_pydict() if stored else {}
    cells |= dataset.remove_columns(stored)[numbers] if len(stored) < len(dataset.column_names) else {}
    return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


def _may_hold_a_source(cells: Any, is_a_source: bool = False) -> Any:
    """Says, for each cell of an Arrow array of messages, whether any part in it has a value under a medium's key."""
    import numpy
    import pyarrow
    from pyarrow import compute, types

    if isinstance(cells, pyarrow.ExtensionArray):  # `datasets.Json`, whose keys are in its text
        found = compute.match_substring_regex(cells.storage, f'"({"|".join(SOURCES)})"\\s*:\\s*[^n\\s]')
        return cells.is_valid() if is_a_source else found.fill_null(False)
    found = numpy.zeros(len(cells), bool)
    if is_a_source:
        return cells.is_valid()
    if types.is_struct(cells.type):
        for field, values in zip(cells.type, cells.flatten(), strict=True):
            found |= numpy.asarray(_may_hold_a_source(values, field.name in SOURCES))
    elif hasattr(cells.type, "value_type") and hasattr(cells, "flatten"):
        owners = numpy.repeat(numpy.arange(len(cells)), numpy.asarray(compute.list_value_length(cells).fill_null(0)))
        found[owners[numpy.asarray(_may_hold_a_source(cells.flatten()))]] = True
    return pyarrow.array(found)


def _filled_rows(column: Any, is_of_turns: bool) -> Iterator[tuple[int, Row]]:
    """Yields the rows whose one cell is not empty, each with its number. Arrow finds them, so few are decoded."""
    from pyarrow import compute, types

    in_arrow = column.with_format("arrow")
    for start in range(0, len(column), _MOST_CELLS):
        (cells,) = in_arrow[start : start + _MOST_CELLS].columns
        if is_of_turns:
            sizes = _may_hold_a_source(cells.combine_chunks())
        elif types.is_list(cells.type) or types.is_large_list(cells.type):
            sizes = compute.list_value_length(cells)
        else:
            sizes = compute.binary_length(cells) if types.is_string(cells.type) else cells.is_valid()
        numbers = [start + place for place in compute.indices_nonzero(sizes).to_pylist()]
        for some in filter(None, (numbers[:1], numbers[1:])):  # in a column of media, the first is the last to be read
            yield from zip(some, undecoded_rows(column, some), strict=True)


def telling_rows(dataset: Any, names: Collection[str] | None = None, reads_all_turns: bool = False) -> Iterator[Row]:
    """Yields, for each of these columns of a stored dataset, the first row in which it holds media.

    It looks at the first thousand cells that are not empty, or at all of a column of messages if asked.
    """
    for name in dataset.column_names if is_stored(dataset) else ():
        feature = repr(dataset.features[name])
        is_of_turns = "'role'" in feature or name in CONVERSATIONS
        is_json = name in CONVERSATIONS and "Json" in feature
        may_hold_media = _FIELDS_OF_PARTS.search(feature) or (not is_of_turns and re.search("string|binary", feature))
        if (names is None or name in names) and (may_hold_media or name in KIND_IN):
            rows = _filled_rows(dataset.with_format(None).select_columns([name]), "'role'" in feature or is_json)
            rows = itertools.islice(rows, None if is_of_turns and reads_all_turns else _MOST_CELLS)
            if (number := next((at for at, row in rows if any(media_in_cell(name, row[name]))), None)) is not None:
                yield from undecoded_rows(dataset.with_format(None), [number])
