"""The result files. Each records the code that produced it."""

import json
from typing import Any

from vlfix._engine import registry
from vlfix._engine.records import Fault

from .environments import ROOT
from .stacks import Stack

FOLDER = ROOT / "matrix/results"


def faults_of(stack: Stack) -> list[Fault]:
    return [fault for fault in registry.faults() if all(map(stack.versions.get, fault.affects))]


def load(stack: Stack) -> dict[str, Any]:
    path = FOLDER / f"{stack.name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save(stack: Stack, record: dict[str, Any]) -> None:
    """One line for each cell, so that a diff shows what moved."""

    def written(name: str, value: Any) -> str:
        if name not in ("faults", "answers"):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value[key])}" for key in sorted(value)) + "\n }"

    FOLDER.mkdir(exist_ok=True)
    draft = FOLDER / f"{stack.name}.draft"
    draft.write_text(
        "{\n" + ",\n".join(f' "{name}": {written(name, value)}' for name, value in record.items()) + "\n}\n"
    )
    draft.replace(FOLDER / f"{stack.name}.json")
