"""The stored cells: a file for each stack, and a line for each cell, so that a diff shows what moved."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from .cells import Cell, Key
from .stacks import Stack

FOLDER = Path(__file__).with_name("results")
Cells = dict[Key, Cell]
Evidence = Mapping[Stack, Cells]


def path_of(stack: Stack, folder: Path = FOLDER) -> Path:
    return folder / f"{stack.name}.jsonl"


def load(stack: Stack, folder: Path = FOLDER) -> Cells:
    path = path_of(stack, folder)
    cells = [Cell(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    return {cell.key: cell for cell in cells}


def as_a_line(cell: Cell) -> str:
    fields = cell.key._asdict() | dataclasses.asdict(cell)
    return json.dumps({name: value for name, value in fields.items() if value or name in Key._fields})


def save(stack: Stack, cells: Iterable[Cell], folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = path_of(stack, folder).with_suffix(".draft")
    draft.write_text("".join(f"{as_a_line(cell)}\n" for cell in sorted(cells, key=lambda cell: cell.key[:2])))
    draft.replace(path_of(stack, folder))


def of_kind(cells: Cells, kind: str, side: str) -> list[Cell]:
    return [cell for cell in cells.values() if cell.kind == kind and cell.side == side]


def other_side(cells: Cells, cell: Cell, side: str) -> Cell | None:
    return cells.get(cell.key._replace(side=side))
