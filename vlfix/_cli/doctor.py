"""`vlfix doctor`."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

import vlfix
from vlfix._cli.exits import CANNOT_RUN, HEALTHY, STILL_WRONG, cannot_run, lacks_libraries
from vlfix._cli.model_doctor import run_on_a_model
from vlfix._engine import registry, selection
from vlfix._engine.report import describe_stack
from vlfix._lab.doctor import Finding, Outcome, examine, hardware, test_bench, worst
from vlfix._lab.verdicts import NOT_RUN, OK, WRONG


class _Progress:
    """A bar in a terminal; in a log, a line for each tenth."""

    def __init__(self) -> None:
        self.tenths = -1

    def __call__(self, done: int, total: int, label: str) -> None:
        if sys.stderr.isatty():
            bar = f"[{'#' * (24 * done // total):24}] {done}/{total} {label}" if done < total else ""
            print(f"\r\033[K{bar}", end="", file=sys.stderr, flush=True)
        elif 10 * done // total > self.tenths:
            self.tenths = 10 * done // total
            print(f"{done}/{total} {label}", file=sys.stderr, flush=True)


def _worded(outcome: Outcome, kind: str) -> str:
    return "slow" if kind in ("waste", "speed-up") and outcome.verdict == WRONG else str(outcome)


def _print_table(findings: Sequence[Finding]) -> None:
    rows, notes = [("fault", "cases", "stock", "patched")], []
    kinds = {fault.id: fault.kind for fault in registry.faults()}
    for finding in findings:
        ran = sum(outcome.verdict != NOT_RUN for outcome in finding.patched.values())
        stock, patched = (worst(list(side.values())) for side in (finding.stock, finding.patched))
        rows.append((finding.id, f"{ran}/{len(finding.patched)}", _worded(stock, kinds[finding.id]), str(patched)))
        for name, outcome in finding.patched.items():
            if outcome.verdict != OK:
                why = outcome.detail or f"its fix is {finding.state}"
                notes.append(f"{finding.id}{'' if name == 'all' else f' ({name})'}: {outcome}: {why}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("", *notes, sep="\n")


def run_doctor(options: argparse.Namespace) -> int:
    if options.model is not None:
        return run_on_a_model(options)
    if problem := lacks_libraries("doctor runs tiny models", "torch", "transformers"):
        return cannot_run(options, problem)
    try:
        chosen = registry.checked_ids(options.faults, "the command")
    except ValueError as error:
        return cannot_run(options, str(error))
    print("Importing torch and transformers", file=sys.stderr, flush=True)
    try:
        with test_bench():
            findings = examine([f for f in registry.faults() if f.id in chosen or not chosen], _Progress())
    except (ImportError, RuntimeError) as error:
        return cannot_run(options, f"this stack cannot be imported: {error}")
    report, machine = selection.status(), hardware()
    faults = {fault.id for fault in registry.faults() if fault.kind != "speed-up"}
    on_stock = sum(any(outcome.is_bad for outcome in f.stock.values()) for f in findings if f.id in faults)
    remaining = sum(any(outcome.is_bad for outcome in finding.patched.values()) for finding in findings)
    has_run = any(outcome.verdict != NOT_RUN for f in findings for outcome in f.patched.values())
    if options.json:
        record: dict[str, Any] = {"versions": report.versions, "untested": report.untested, "hardware": machine}
        record |= {"ok": has_run and not remaining, "faults": [finding.as_dict() for finding in findings]}
        print(json.dumps(record, indent=2))
    else:
        print(f"vlfix {vlfix.__version__} on {describe_stack(report)}; {machine}\n")
        _print_table(findings)
        print(f"Faults shown: {on_stock} on stock, {remaining} after patching." if has_run else "No probe could run.")
    return STILL_WRONG if remaining else HEALTHY if has_run else CANNOT_RUN
