"""Runs inside a stack's environment: `python -m matrix.cell OUTPUT [FAULT ...]`."""

import json
import platform
import sys
from pathlib import Path
from typing import Any

import vlfix
from vlfix import _doctor, _registry


def _side(outcomes: dict[str, _doctor.Outcome]) -> dict[str, Any]:
    worst = _doctor.worst(list(outcomes.values()))
    bad = [name for name, outcome in outcomes.items() if outcome.is_bad]
    side: dict[str, Any] = {"verdict": worst.verdict}
    if bad:
        side |= {"bad": len(bad), "worst": next(name for name in bad if outcomes[name] is worst)}
    if worst.verdict == _doctor.WRONG and worst.distance:
        side["by"] = float(f"{worst.distance:.2g}")
    return side | ({"detail": worst.detail[:120]} if worst.detail else {})


def main(output: str, *fault_ids: str) -> None:
    with _doctor.test_bench():
        from .answers import answers

        if vlfix.status().versions["trl"]:
            from trl import GRPOTrainer  # noqa: F401  (a release that cannot be imported is recorded as such)

        stock_answers = answers()
        findings = _doctor.examine([fault for fault in _registry.faults() if fault.id in fault_ids], lambda *_: None)
        patched_answers = answers()
    faults = {
        finding.id: {
            "state": finding.state,
            "cases": sum(outcome.verdict != _doctor.NOT_RUN for outcome in finding.patched.values()),
            "stock": _side(finding.stock),
            "patched": _side(finding.patched),
        }
        for finding in findings
    }
    versions = {name: version for name, version in vlfix.status().versions.items() if version}
    record = {"versions": versions | {"python": platform.python_version()}, "hardware": _doctor.hardware()}
    both = {family: {"stock": stock_answers[family], "patched": patched_answers[family]} for family in stock_answers}
    Path(output).write_text(json.dumps(record | {"faults": faults, "answers": both}))


if __name__ == "__main__":
    main(*sys.argv[1:])
