"""`vlfix status`."""

import argparse
import json
import shutil
import textwrap

import vlfix
from vlfix import _settings
from vlfix._engine import registry, selection
from vlfix._engine.report import describe_stack


def _wrapped(label: str, text: str, indent: int) -> str:
    width = max(shutil.get_terminal_size((120, 24)).columns, indent + 30)
    return textwrap.fill(text, width, initial_indent=f"  {label}".ljust(indent), subsequent_indent=" " * indent)


def show_status(options: argparse.Namespace) -> int:
    report = selection.status()
    present = [fault for fault in registry.faults() if report[fault.id].state not in ("not needed", "failed")]
    if options.json:
        record = report.as_dict()
        for entry, fault in zip(record["faults"], registry.faults(), strict=True):
            entry |= {"present": fault in present, "effect": fault.effect, "remedy": fault.remedy}
        print(json.dumps(record, indent=2))
        return 0
    print(f"vlfix {vlfix.__version__} on {describe_stack(report)}")
    for problem in sorted({fault.reason for fault in report if fault.state == "failed"}):
        print(f"Cannot tell: {problem}")
    if present:
        print(f"\nThis stack has {len(present)} of the {len(report.faults)} known faults:\n")
        indent = 4 + max(len(fault.id) for fault in present)
        print("\n".join(_wrapped(fault.id, fault.effect, indent) for fault in present))
        print("\nvlfix.apply() or VLFIX=1 patches them. `vlfix doctor` measures them here.")
    if _settings.is_switched_off():
        print("VLFIX=0 is set, so nothing will be patched.")
    return 0
