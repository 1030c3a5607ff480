"""A dataset's rows, as they reach a trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlfix._engine.call import Call
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer

Row = Mapping[str, Any]
CONVERSATIONS = ("messages", "prompt", "completion", "chosen", "rejected")
_ROWS_READ_AHEAD = 256


def rows_of(inputs: Any) -> list[Row]:
    """Returns a batch as rows. Online DPO's is a dict of columns, and the other trainers' a list of rows."""
    if not isinstance(inputs, Mapping):
        return list(inputs)
    columns = {name: cells for name, cells in inputs.items() if isinstance(cells, list)}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=False)]


def has_image_column(row: Mapping[str, Any]) -> bool:
    return "image" in row or "images" in row


def images_of(row: Mapping[str, object]) -> list[Any]:
    cell = row["images"] if "images" in row else row.get("image")
    return [] if cell is None else list(cell) if isinstance(cell, list | tuple) else [cell]


def is_a_conversation(prompt: object) -> bool:
    """Says whether the prompt is a list of messages. A subclass may take any kind, such as lists of ids."""
    return isinstance(prompt, list) and all(isinstance(turn, dict) and "role" in turn for turn in prompt)


def in_parts(prompt: Any, images: int = 0) -> Any:
    """Returns a copy of a conversation whose turns are lists of parts, with the images opening the first user turn."""
    if isinstance(prompt, str):
        return prompt
    turns = []
    for turn in prompt:
        if isinstance(turn.get("content"), str):
            shown, images = (images, 0) if turn["role"] == "user" else (0, images)
            turn = turn | {"content": [*[{"type": "image"}] * shown, {"type": "text", "text": turn["content"]}]}
        turns.append(turn)
    return turns


def _summary(rows: Sequence[Mapping[str, object]]) -> list[object]:
    return [(repr(row.get("prompt")), list(row), list(map(id, images_of(row)))) for row in rows]


def _note_the_loaded_rows(call: Call) -> None:
    state, rows = state_of(call.instance), next(reversed(call.by_name().values()))  # its name differs by release
    if state.rows_as_loaded is None and isinstance(rows, list):
        state.rows_as_loaded = _summary(rows)


READ_AHEAD = AtTrainer("batches", check=_note_the_loaded_rows, only_on={"trl": ">=0.20"})
"""What `opening_rows` needs."""


def opening_rows(trainer: Trainer, first_batch: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the dataset's first rows, so that a bad one does not stop a long run.

    There are none where reading them could run the user's code, or where that code changes them on their way.
    """
    dataset = trainer.train_dataset
    is_stored = type(dataset) is list or (type(dataset).__name__ == "Dataset" and hasattr(dataset, "format"))
    if not is_stored or getattr(dataset, "format", {}).get("type") == "custom":
        return []
    if not getattr(trainer.data_collator, "__module__", "").startswith("trl."):
        return []
    if state_of(trainer).rows_as_loaded != _summary(first_batch):
        return []
    return [dataset[index] for index in range(min(len(dataset), _ROWS_READ_AHEAD))]
