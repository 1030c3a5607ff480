"""Names a dataset's row in an error, by its number where that can be found, its words and its files."""

import contextlib
from collections.abc import Sequence
from typing import Any

from vlfix._seams.context import context
from vlfix._seams.trainers.clips import as_stored
from vlfix._seams.trainers.columns import undecoded_rows
from vlfix._seams.trainers.row_forms import texts_of, videos_in
from vlfix._seams.trainers.rows import CONVERSATIONS, Row, images_of, is_a_conversation
from vlfix._seams.trainers.samples import Sample, sample_of, source_of


def _words(cell: Any) -> str:
    return " ".join(texts_of(cell)) if is_a_conversation(cell) else str(cell)


def _media_of(row: Row) -> list[object]:
    """Returns the row's images, and its videos' paths or bytes."""
    talks = [Sample(row[name]) for name in CONVERSATIONS if is_a_conversation(row.get(name))]
    inline = [source_of(part) for talk in talks for part in talk.media("video")]
    videos = map(as_stored, videos_in(row, "videos") or videos_in(row, "video") or inline)
    files = [file for video in videos for file in (video if isinstance(video, list) else [video])]  # or its frames
    return [*images_of(row), *(file for file in files if isinstance(file, str | bytes))]


def _number_in(dataset: Any, row: Row) -> int | None:
    """Finds the one stored row that has the same words and plain cells, and among several the same images."""
    if type(dataset).__name__ != "Dataset":
        return None

    def has_words(cell: object) -> bool:
        return isinstance(cell, str | int | float) or (bool(cell) and is_a_conversation(cell))

    wanted = {name: _words(row[name]) for name in dataset.column_names if has_words(row.get(name))}
    stored = dataset.with_format(None)
    alike = [
        number
        for number, cells in enumerate(stored.select_columns(list(wanted)))
        if all(_words(cells[name]) == words for name, words in wanted.items())
    ]
    if len(alike) > 1:
        alike = [number for number in alike if _media_of(undecoded_rows(stored, [number])[0]) == _media_of(row)]
    return alike[0] if len(alike) == 1 else None


def name_of(row: Row, column: str, datasets: Sequence[Any]) -> str:
    """`column` holds the row's prompt."""
    sample = sample_of(row.get(column), images_of(row))
    sources = [*sample.images, *(source_of(part) for part in sample.media("image") if isinstance(part, dict))]
    sources += [as_stored(source_of(part)) for part in sample.media("video")]
    names = [each if isinstance(each, str) else getattr(each, "filename", "") for each in sources]
    numbers = [context.row_number]
    for dataset in datasets if context.row_number is None else ():
        with contextlib.suppress(Exception):  # the error at hand matters more
            numbers += [_number_in(dataset, row)]
    which = next((f"row {number}" for number in numbers if number is not None), "the row")
    return f"{which} ({', '.join([repr(_words(row.get(column))[-60:]), *(str(name)[:200] for name in names if name)])})"
