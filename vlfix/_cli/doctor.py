"""`vlfix doctor`."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

import vlfix
from vlfix._engine import registry, selection
from vlfix._engine.report import describe_stack
from vlfix._engine.stack import version_of
from vlfix._lab.doctor import NOT_RUN, OK, Finding, examine, hardware, test_bench, worst

_HEALTHY, _STILL_WRONG, _CANNOT_RUN = 0, 1, 2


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


def _print_table(findings: Sequence[Finding]) -> None:
    rows, notes = [("fault", "cases", "stock", "patched")], []
    for finding in findings:
        ran = sum(outcome.verdict != NOT_RUN for outcome in finding.patched.values())
        stock, patched = (worst(list(side.values())) for side in (finding.stock, finding.patched))
        rows.append((finding.id, f"{ran}/{len(finding.patched)}", str(stock), str(patched)))
        for name, outcome in finding.patched.items():
            if outcome.verdict != OK:
                why = outcome.detail or f"its fix is {finding.state}"
                notes.append(f"{finding.id}{'' if name == 'all' else f' ({name})'}: {outcome}: {why}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("", *notes, sep="\n")


def run_doctor(options: argparse.Namespace) -> int:
    if missing := [package for package in ("torch", "transformers") if not version_of(package)]:
        return _cannot_run(options, f"doctor runs tiny models. Install what they need: pip install {' '.join(missing)}")
    try:
        chosen = registry.checked_ids(options.faults, "the command")
    except ValueError as error:
        return _cannot_run(options, str(error))
    print("Importing torch and transformers", file=sys.stderr, flush=True)
    try:
        with test_bench():
            findings = examine([f for f in registry.faults() if f.id in chosen or not chosen], _Progress())
    except (ImportError, RuntimeError) as error:
        return _cannot_run(options, f"this stack cannot be imported: {error}")
    report, machine = selection.status(), hardware()
    on_stock = sum(any(outcome.is_bad for outcome in finding.stock.values()) for finding in findings)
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
    return _STILL_WRONG if remaining else _HEALTHY if has_run else _CANNOT_RUN


def _cannot_run(options: argparse.Namespace, reason: str) -> int:
    print(f"vlfix: {reason}", file=sys.stderr)
    if options.json:
        print(json.dumps({"ok": False, "error": reason}))
    return _CANNOT_RUN
