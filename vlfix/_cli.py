"""`vlfix status` and `vlfix doctor`."""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from . import __version__, _doctor, _engine, _registry, _settings, _stack, _startup
from ._report import describe_stack

_HEALTHY, _STILL_WRONG, _CANNOT_RUN = 0, 1, 2


def _wrapped(label: str, text: str, indent: int) -> str:
    width = max(shutil.get_terminal_size((120, 24)).columns, indent + 30)
    return textwrap.fill(text, width, initial_indent=f"  {label}".ljust(indent), subsequent_indent=" " * indent)


def _status(options: argparse.Namespace) -> int:
    report = _engine.status()
    present = [fault for fault in _registry.faults() if report[fault.id].state not in ("not needed", "failed")]
    if options.json:
        record = report.as_dict()
        for entry, fault in zip(record["faults"], _registry.faults(), strict=True):
            entry |= {"present": fault in present, "effect": fault.effect, "remedy": fault.remedy}
        print(json.dumps(record, indent=2))
        return _HEALTHY
    print(f"vlfix {__version__} on {describe_stack(report)}")
    for problem in sorted({fault.reason for fault in report if fault.state == "failed"}):
        print(f"Cannot tell: {problem}")
    if present:
        print(f"\nThis stack has {len(present)} of the {len(report.faults)} known faults:\n")
        indent = 4 + max(len(fault.id) for fault in present)
        print("\n".join(_wrapped(fault.id, fault.effect, indent) for fault in present))
        print("\nvlfix.apply() or VLFIX=1 patches them. `vlfix doctor` measures them here.")
    if _settings.is_switched_off():
        print("VLFIX=0 is set, so nothing will be patched.")
    return _HEALTHY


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


def _print_table(findings: Sequence[_doctor.Finding]) -> None:
    rows, notes = [("fault", "cases", "stock", "patched")], []
    for finding in findings:
        ran = sum(outcome.verdict != _doctor.NOT_RUN for outcome in finding.patched.values())
        stock, patched = (_doctor.worst(list(side.values())) for side in (finding.stock, finding.patched))
        rows.append((finding.id, f"{ran}/{len(finding.patched)}", str(stock), str(patched)))
        for name, outcome in finding.patched.items():
            if outcome.verdict != _doctor.OK:
                why = outcome.detail or f"its fix is {finding.state}"
                notes.append(f"{finding.id}{'' if name == 'all' else f' ({name})'}: {outcome}: {why}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("", *notes, sep="\n")


def _examine(options: argparse.Namespace) -> int:
    if missing := [package for package in ("torch", "transformers") if not _stack.version_of(package)]:
        return _cannot_run(options, f"doctor runs tiny models. Install what they need: pip install {' '.join(missing)}")
    try:
        chosen = _registry.checked_ids(options.faults, "the command")
    except ValueError as error:
        return _cannot_run(options, str(error))
    print("Importing torch and transformers", file=sys.stderr, flush=True)
    try:
        with _doctor.test_bench():
            findings = _doctor.examine([f for f in _registry.faults() if f.id in chosen or not chosen], _Progress())
    except (ImportError, RuntimeError) as error:
        return _cannot_run(options, f"this stack cannot be imported: {error}")
    report, hardware = _engine.status(), _doctor.hardware()
    on_stock = sum(any(outcome.is_bad for outcome in finding.stock.values()) for finding in findings)
    remaining = sum(any(outcome.is_bad for outcome in finding.patched.values()) for finding in findings)
    has_run = any(outcome.verdict != _doctor.NOT_RUN for f in findings for outcome in f.patched.values())
    if options.json:
        record: dict[str, Any] = {"versions": report.versions, "untested": report.untested, "hardware": hardware}
        record |= {"ok": has_run and not remaining, "faults": [finding.as_dict() for finding in findings]}
        print(json.dumps(record, indent=2))
    else:
        print(f"vlfix {__version__} on {describe_stack(report)}; {hardware}\n")
        _print_table(findings)
        print(f"Faults shown: {on_stock} on stock, {remaining} after patching." if has_run else "No probe could run.")
    return _STILL_WRONG if remaining else _HEALTHY if has_run else _CANNOT_RUN


def _cannot_run(options: argparse.Namespace, reason: str) -> int:
    print(f"vlfix: {reason}", file=sys.stderr)
    if options.json:
        print(json.dumps({"ok": False, "error": reason}))
    return _CANNOT_RUN


def main(arguments: Sequence[str] | None = None) -> int:
    _startup.disarm()  # both commands look at the stock libraries first
    parser = argparse.ArgumentParser(prog="vlfix", description="Correct GRPO training for vision-language models.")
    parser.add_argument("--version", action="version", version=f"vlfix {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    status = commands.add_parser("status", help="list the faults that the installed releases have")
    status.set_defaults(run=_status)
    doctor = commands.add_parser("doctor", help="measure each fault here, stock and patched")
    doctor.add_argument("faults", nargs="*", metavar="FAULT", help="fault ids; all by default")
    doctor.set_defaults(run=_examine)
    for command in (status, doctor):
        command.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    return int(options.run(options))
