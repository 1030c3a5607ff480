"""Runs inside a stack's environment: `python -m matrix.cell OUTPUT [FAULT ...]`."""

import json
import platform
import sys
from pathlib import Path
from typing import Any

import vlfix
from vlfix._engine import registry
from vlfix._lab import doctor
from vlfix._lab.families import RECORDS
from vlfix._lab.verdicts import NOT_RUN, WRONG

from . import crashes


def _side(outcomes: dict[str, doctor.Outcome]) -> dict[str, Any]:
    worst = doctor.worst(list(outcomes.values()))
    bad = [name for name, outcome in outcomes.items() if outcome.is_bad]
    side: dict[str, Any] = {"verdict": worst.verdict}
    if bad:
        side |= {"bad": len(bad), "worst": next(name for name in bad if outcomes[name] is worst)}
    if worst.verdict == WRONG and worst.distance:
        side["by"] = float(f"{worst.distance:.2g}")
    return side | ({"detail": worst.detail[:120]} if worst.detail else {})


def main(output: str, *fault_ids: str) -> None:
    seen = []

    def note(fault_id: str, error: Exception) -> None:
        if not crashes.is_the_recorders_own(error):
            seen.append(crashes.described(fault_id, error))

    with doctor.test_bench():
        from .answers import answers
        from .resumed import record_problem

        if vlfix.status().versions["trl"]:
            from trl import GRPOTrainer  # noqa: F401  (a release that cannot be imported is recorded as such)

        stock_answers = answers()
        chosen = [fault for fault in registry.faults() if fault.id in fault_ids]
        findings = doctor.examine(chosen, lambda *_: None, note)
        vlfix.apply(skip=[fault.id for fault in chosen if fault.kind == "speed-up"])
        patched_answers = answers()
        problem = record_problem()
    faults = {
        finding.id: {
            "state": finding.state,
            "cases": sum(outcome.verdict != NOT_RUN for outcome in finding.patched.values()),
            "families": [name for name in finding.harmed if name in RECORDS],
            "spared": [name for name in finding.spared if name in RECORDS],
            "stock": _side(finding.stock),
            "patched": _side(finding.patched),
        }
        for finding in findings
    }
    versions = {name: version for name, version in vlfix.status().versions.items() if version}
    record = {"versions": versions | {"python": platform.python_version()}, "hardware": doctor.hardware()}
    both = {family: {"stock": stock_answers[family], "patched": patched_answers[family]} for family in stock_answers}
    found = {"checkpoint record": problem or "ok", "faults": faults, "answers": both, "crashes": seen}
    Path(output).write_text(json.dumps(record | found))


if __name__ == "__main__":
    main(*sys.argv[1:])
