"""Lets a fix change a rollout's rows for the model. The dataset and the rewards keep the cells as they were written."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fix
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.rows import Row, rows_of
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
        cells |= {name: row.get(name, _ABSENT) for name in changed.keys() - cells.keys() - {"prompt"}}
    edited = [{**row, **changed} for row, changed in zip(rows, changes, strict=True)]
    if isinstance(inputs, Mapping):
        call.set("inputs", {**inputs, **{name: [row[name] for row in edited] for name in edited[0]}})
    else:
        call.set("inputs", edited)


def _restore_cells(call: Call) -> None:
    state = state_of(call.instance)
    written, state.cells_as_written = state.cells_as_written, []
    if call.accepts("inputs") and len(rows := call.get("inputs")) == len(written):
        rows = [row | cells for row, cells in zip(rows, written, strict=True)]
        call.set("inputs", [{name: cell for name, cell in row.items() if cell is not _ABSENT} for row in rows])
        return
    # Online DPO passes each column as a keyword, once for each of a pair's two completions.
    for name in {name for cells in written for name in cells} & call.kwargs.keys():
        column = [cells.get(name, cell) for cells, cell in zip(written * 2, call.kwargs.pop(name), strict=False)]
        if not any(cell is _ABSENT for cell in column):
            call.kwargs[name] = column


def edit_rows(edit: Edit, place: places.Rollout) -> list[Fix]:
    @functools.wraps(edit)
    def prepare(call: Call) -> None:
        _replace_cells(call, edit)

    return [
        AtTrainer("rollout", check=_forget_earlier_rows, prepare=prepare, place=place),
        AtTrainer("pairs", check=_forget_earlier_rows, prepare=prepare, place=place),
        AtTrainer("rewards", prepare=_restore_cells, place=places.Rewards.CELLS_AS_WRITTEN),
    ]
