"""`vlfix explain`."""

import argparse
import json
import os
import sys
from typing import Any

from vlfix import _settings
from vlfix._advice import harms, logs, signatures
from vlfix._cli.exits import HEALTHY, cannot_run
from vlfix._engine import registry, selection
from vlfix._engine.records import Fault


def _advice(fault: Fault) -> str:
    if fault.kind == "guard":
        return "Change that input or setting. After vlfix.apply(), the run stops with a message that says how."
    if fault.kind == "speed-up":
        return "Call vlfix.apply(speedups=True), or set VLFIX_SPEEDUPS=1."
    return "Put `import vlfix; vlfix.apply()` at the top of the script, or set VLFIX=1."


def _entry(fault: Fault, installed: list[str], line: str = "", lacks_a_traceback: bool = False) -> dict[str, object]:
    entry = {"id": fault.id, "kind": fault.kind, "matched": line, "lacks_a_traceback": lacks_a_traceback}
    entry |= {"trigger": fault.trigger, "effect": fault.effect, "remedy": fault.remedy, "advice": _advice(fault)}
    return entry | {"affects": dict(fault.affects), "present": fault.id in installed}


def _print(entry: dict[str, Any], heading: str) -> None:
    releases = " with ".join(f"{package} {text}" for package, text in entry["affects"].items())
    lines = {
        "Matched": entry["matched"],
        "Met when": entry["trigger"],
        "Cause": entry["effect"],
        "Releases": releases + ", as installed here" * entry["present"],
        "What to do": entry["advice"],
        "The fix": entry["remedy"],
    }
    print(f"{heading}: {entry['id']}", *(f"  {name + ':':12}{text}" for name, text in lines.items() if text), sep="\n")
    print("  Other causes print this text too. Pass the whole traceback to be sure.\n" * entry["lacks_a_traceback"])


def _entries_in(file: str, installed: list[str]) -> list[dict[str, object]]:
    is_piped = file == "-"
    if is_piped and sys.stdin.isatty():
        print("Paste the traceback, then press Ctrl-D.", file=sys.stderr)
    source = 0 if is_piped else os.path.expanduser(file)
    with open(source, encoding="utf-8", errors="replace", closefd=not is_piped) as log:
        found = signatures.faults_in(log, installed)
    return [_entry(match.fault, installed, match.line, match.lacks_a_traceback) for match in found]


def run_explain(options: argparse.Namespace) -> int:
    installed = [fault.id for fault in harms.on_the_stack(selection.status())]
    faults, typed = {fault.id: fault for fault in registry.faults()}, _settings.as_an_id(options.file)
    is_an_id = typed in faults and not os.path.isfile(options.file)
    try:
        entries = [_entry(faults[typed], installed)] if is_an_id else _entries_in(options.file, installed)
    except OSError as error:
        remedy = _settings.nearest(typed, list(faults)) or " Name a log file or a fault id, or pipe a log in."
        return cannot_run(options, f"cannot read {options.file}: {error.strerror}.{remedy}")
    except logs.NotText:
        name = "the input" if options.file == "-" else options.file
        return cannot_run(options, f"{name} is not text. If it is a packed log, unpack it: zcat LOG | vlfix explain")
    if options.json:
        print(json.dumps({"faults": entries}, indent=2))
    elif not entries:
        print("No known fault prints any of this. Most faults are silent: `vlfix status --model PATH` lists yours.")
    else:
        for place, entry in enumerate(entries):
            _print(entry, "Fault" if is_an_id else "Also fits" if place else "Best match")
    return HEALTHY
