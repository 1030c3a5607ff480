"""What the results say is wrong with the registry, or with vlfix."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from vlfix._engine import registry
from vlfix._engine.releases import matches
from vlfix._lab.case import as_distance
from vlfix._lab.verdicts import BAD, NOT_RUN

from .stacks import Stack

Records = Mapping[Stack, dict[str, Any]]
SAME_ANSWER = 1e-3


def usable(records: Records) -> Records:
    return {stack: record for stack, record in records.items() if "faults" in record}


def distances(records: Records, family: str, side: str) -> dict[Stack, float]:
    """How far each release's answer is from the median of all patched answers. An error is infinitely far."""
    answers = {
        stack: record["answers"][family] for stack, record in usable(records).items() if family in record["answers"]
    }
    patched = [answer["patched"] for answer in answers.values() if isinstance(answer["patched"], list)]
    usual = [statistics.median(filter(math.isfinite, column)) for column in zip(*patched, strict=True)]
    return {
        stack: max(as_distance(abs(a - b)) for a, b in zip(answer[side], usual, strict=True))
        if isinstance(answer[side], list)
        else float("inf")
        for stack, answer in answers.items()
    }


def families(records: Records) -> list[str]:
    return sorted({family for record in usable(records).values() for family in record["answers"]})


def harmed(records: Records, fault_id: str) -> dict[Stack, list[str]]:
    """The stacks on which stock shows the fault, each with the families that show it."""
    cells = {stack: record["faults"].get(fault_id) for stack, record in usable(records).items()}
    return {
        stack: cell.get("families", []) for stack, cell in cells.items() if cell and cell["stock"]["verdict"] in BAD
    }


def due_cells(stack: Stack, record: Mapping[str, Any]) -> dict[str, str]:
    """The verdict with vlfix of each fault whose range holds this stack. One that has no result is not run."""
    due = [fault.id for fault in registry.faults() if matches(fault.affects, stack.versions)]
    cells = record.get("faults", {})
    return {name: cells[name]["patched"]["verdict"] if name in cells else NOT_RUN for name in due}


def problems(records: Records) -> list[str]:
    found = [f"{stack}: no result" for stack, record in records.items() if not record]
    for stack, record in usable(records).items():
        if (outcome := record.get("checkpoint record", "not run")) != "ok":
            found.append(f"{stack}: vlfix.json: {outcome}")
    for fault in registry.faults():
        for stack, record in usable(records).items():
            if not (cell := record["faults"].get(fault.id)):
                continue
            is_declared, is_shown = matches(fault.affects, stack.versions), cell["stock"]["verdict"] in BAD
            if cell["patched"]["verdict"] in BAD or cell["state"] == "failed":
                found.append(f"{stack}: {fault.id} is wrong after patching")
            if is_shown and not is_declared:
                found.append(f"{stack}: {fault.id} shows on stock outside its range")
        if not harmed(records, fault.id):
            found.append(f"{fault.id} shows on no stack")
    for family in families(records):
        outliers = [stack for stack, gap in distances(records, family, "patched").items() if not gap < SAME_ANSWER]
        found += [f"{stack}: {family} gives another answer after patching" for stack in outliers]
    return found
