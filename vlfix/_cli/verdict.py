"""The few lines with which `vlfix status --model` opens."""

import textwrap
from collections.abc import Sequence
from typing import Any

from vlfix._advice.harms import meets_any_run
from vlfix._advice.measured import Versions
from vlfix._engine.records import Fault
from vlfix._engine.report import Report

_WIDTH, _LINES_OF_SETTINGS = 120, 3
_RIGHT, _WRONG, _CRASHES = "right", "silently wrong", "crashes"
_STANDINGS = {
    "proved right": "With vlfix, this family is proved right",
    "refused": "With vlfix, some of this family's inputs are refused, with the cause (docs/models.md)",
    "crashes": "This family crashes even with vlfix (docs/models.md)",
    "wrong": "This family is wrong even with vlfix (docs/models.md)",
    "untested": "This family is untested, and may have faults that vlfix does not know",
}


def _in_any_run(faults: Sequence[Fault], versions: Versions) -> list[Fault]:
    return [fault for fault in faults if fault.kind != "waste" and meets_any_run(fault, versions)]


def of_an_ordinary_run(faults: Sequence[Fault], versions: Versions) -> str:
    kinds = {fault.kind for fault in _in_any_run(faults, versions)}
    return _WRONG if "wrong" in kinds else _CRASHES if kinds else _RIGHT


def _filled(opening: str, items: Sequence[str], most_lines: int) -> list[str]:
    """Leaves out whole items until the rest fit."""
    for kept in range(len(items), 0, -1):
        rest = f"; and {len(items) - kept} more" if kept < len(items) else ""
        text = f"{opening} {'; '.join(items[:kept])}{rest}."
        if len(found := textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)) <= most_lines:
            return found
    return []


def lines(faults: Sequence[Fault], report: Report, model: dict[str, Any]) -> list[str]:
    """Returns at most nine, so that there are ten with the versions."""
    ordinary, run = _in_any_run(faults, report.versions), f"On stock, an ordinary GRPO run of this {model['family']}"
    said = {_WRONG: "is silently wrong, by:", _CRASHES: "crashes, by:"}.get(model["ordinary_run"])
    found = _filled(f"{run} {said}", [fault.id for fault in ordinary], 2)
    found = found or [f"{run} is right, as far as the known faults go."]
    for kind, opening, most in (("wrong", "Silently wrong with:", _LINES_OF_SETTINGS), ("crash", "Crashes with:", 1)):
        settings = [fault.setting or fault.feature for fault in faults if fault.kind == kind and fault not in ordinary]
        found += _filled(opening, list(dict.fromkeys(filter(None, settings))), most + (len(found) == 1))
    stacks = f", on transformers+TRL {model['stacks'][-1]}" if model["stacks"] else ""
    found += [f"{_STANDINGS[model['standing']]}{stacks}.", *filter(None, [model["remark"]])]
    return [
        *found,
        "vlfix.apply() patches these. --all lists each fault, and `vlfix doctor --model` takes a step.",
    ]
