"""`datasets` opens a video as it reads the row, so a bad file fails before any trainer has seen that row."""

import inspect
from typing import Any

from vlfix._engine.call import Call
from vlfix._seams.trainers.clips import as_stored
from vlfix._seams.trainers.columns import undecoded_rows
from vlfix._seams.trainers.row_forms import videos_in


def _row_being_read(video: Any) -> int | None:
    """Returns the number of this video's row, if one of the callers is reading rows of a stored dataset."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        dataset, key = frame.f_locals.get("self"), frame.f_locals.get("key")
        if frame.f_code.co_name == "_getitem" and isinstance(key, int | list):
            numbers = [key] if isinstance(key, int) else key
            for number, row in zip(numbers, undecoded_rows(dataset.with_format(None), numbers), strict=True):  # type: ignore[union-attr]
                if any(
                    as_stored(candidate) == video
                    for name in row.keys() & {"video", "videos"}
                    for candidate in videos_in(row, name)
                ):
                    return number
    return None


def name_the_row(call: Call) -> object:
    try:
        return call.run()
    except (OSError, RuntimeError, ValueError) as error:
        value = call.get("value")
        if [type(each) for each in error.args] == [str] and (number := _row_being_read(as_stored(value))) is not None:
            named = value if isinstance(value, str) else value.get("path")
            error.args = (f"vlfix: the video of row {number} ({named}) cannot be opened: {error.args[0]}",)
        raise
