"""Lets a fix change a rollout's rows for the model. The dataset and the rewards keep the cells as they were written."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fix
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.clips import Clip
from vlfix._seams.trainers.columns import inline_media
from vlfix._seams.trainers.row_forms import each_part
from vlfix._seams.trainers.rows import Row, images_of, is_a_conversation, rows_of
from vlfix._seams.trainers.samples import Sample, parts_of, sample_of, source_of
from vlfix._seams.trainers.state import state_of

Edit = Callable[[Any, Sequence[Row]], Sequence[Row]]
"""Gets the trainer and its rows, and returns the cells to replace in each row, or nothing."""

_ABSENT = object()


def _forget_earlier_rows(call: Call) -> None:
    state_of(call.instance).cells_as_written = []


def _replace_cells(call: Call, edit: Edit) -> None:
    inputs = call.get("inputs")
    rows = rows_of(inputs)
    if not any(changes := edit(call.instance, rows)):
        return
    acted(edit.__module__)
    state = state_of(call.instance)
    written = state.cells_as_written = state.cells_as_written or [{} for _ in rows]
    for cells, row, changed in zip(written, rows, changes, strict=True):
        cells |= {name: row.get(name, _ABSENT) for name in changed.keys() - cells.keys()}
    edited = [{**row, **changed} for row, changed in zip(rows, changes, strict=True)]
    if isinstance(inputs, Mapping):
        call.set("inputs", {**inputs, **{name: [row[name] for row in edited] for name in edited[0]}})
    else:
        call.set("inputs", edited)


def _with_the_sources_of(row: Row, prompt: Any) -> Any:
    """Returns the prompt with each image as this row has it, such as a path. TRL may have changed the rest."""
    if not is_a_conversation(prompt) or not is_a_conversation(row.get("prompt")):
        return prompt
    inline = {id(part) for part in inline_media(row["prompt"])}
    written, shown = sample_of(row["prompt"], images_of(row)).media("image"), Sample(prompt).media("image")
    if len(written) != len(shown):
        return prompt
    # An empty slot stays one, on releases that give the rewards no column's images in their prompts.
    pairs = zip(shown, written, strict=True)
    parts = {
        id(part): written_part
        for part, written_part in pairs
        if id(written_part) in inline or source_of(part) is not None
    }
    return each_part(prompt, lambda part: parts.get(id(part), part)) if parts else prompt


def _with_videos_as_written(prompt: Any) -> Any:
    def written(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"video": part["video"].written} if isinstance(part.get("video"), Clip) else part

    has_a_clip = is_a_conversation(prompt) and any(written(part) is not part for part in parts_of(prompt))
    return each_part(prompt, written) if has_a_clip else prompt


def _restore_cells(call: Call) -> None:
    state = state_of(call.instance)
    written, state.cells_as_written = state.cells_as_written, []
    prompts = [{"prompt": cells.pop("prompt")} if "prompt" in cells else {} for cells in written]
    if call.accepts("inputs") and len(rows := call.get("inputs")) == len(written):
        rows = [row | cells for row, cells in zip(rows, written, strict=True)]
        rows = [{name: cell for name, cell in row.items() if cell is not _ABSENT} for row in rows]
        if len(given := call.get("prompts") or ()) == len(rows):
            edits = zip(rows, written, prompts, given, strict=True)
            given = [
                _with_the_sources_of(row | written_cells, new) if cells or written_cells else new
                for row, cells, written_cells, new in edits
            ]
            call.set("prompts", list(map(_with_videos_as_written, given)))
        call.set("inputs", rows)
        return
    # Online DPO passes each column as a keyword, once for each of a pair's two completions.
    for name in {name for cells in written for name in cells} & call.kwargs.keys():
        column = [cells.get(name, cell) for cells, cell in zip(written * 2, call.kwargs.pop(name), strict=False)]
        if not any(cell is _ABSENT for cell in column):
            call.kwargs[name] = column


def edit_rows(edit: Edit, place: places.AtRollout) -> list[Fix]:
    @functools.wraps(edit)
    def prepare(call: Call) -> None:
        _replace_cells(call, edit)

    return [
        AtTrainer("rollout", check=_forget_earlier_rows, prepare=prepare, place=place),
        AtTrainer("pairs", check=_forget_earlier_rows, prepare=prepare, place=place),
        AtTrainer("rewards", prepare=_restore_cells, place=places.Rewards.CELLS_AS_WRITTEN),
    ]
