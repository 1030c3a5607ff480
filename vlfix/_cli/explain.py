"""`vlfix explain`."""

import argparse
import json
import sys
from typing import Any

from vlfix._advice import harms, signatures
from vlfix._cli.exits import HEALTHY, cannot_run
from vlfix._engine import selection


def _advice(match: signatures.Match) -> str:
    if match.fault.kind == "guard":
        return "Change that input or setting. After vlfix.apply(), the run stops with a message that says how."
    return "Put `import vlfix; vlfix.apply()` at the top of the script, or set VLFIX=1."


def _entry(match: signatures.Match, installed: list[str]) -> dict[str, object]:
    fault = match.fault
    entry = {"id": fault.id, "kind": fault.kind, "matched": match.line, "lacks_a_traceback": match.lacks_a_traceback}
    entry |= {"trigger": fault.trigger, "effect": fault.effect, "remedy": fault.remedy, "advice": _advice(match)}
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
    print(f"{heading}: {entry['id']}", *(f"  {name + ':':12}{text}" for name, text in lines.items()), sep="\n")
    print("  Other causes print this text too. Pass the whole traceback to be sure.\n" * entry["lacks_a_traceback"])


def run_explain(options: argparse.Namespace) -> int:
    installed = [fault.id for fault in harms.on_the_stack(selection.status())]
    is_piped = options.file == "-"
    if is_piped and sys.stdin.isatty():
        print("Paste the traceback, then press Ctrl-D.", file=sys.stderr)
    try:
        with open(0 if is_piped else options.file, encoding="utf-8", errors="replace", closefd=not is_piped) as log:
            entries = [_entry(match, installed) for match in signatures.faults_in(log, installed)]
    except OSError as error:
        return cannot_run(options, f"cannot read {options.file}: {error.strerror}. Name a log file, or pipe one in.")
    if options.json:
        print(json.dumps({"faults": entries}, indent=2))
    elif not entries:
        print("No known fault prints any of this. Most faults are silent: `vlfix status --model PATH` lists yours.")
    else:
        for place, entry in enumerate(entries):
            _print(entry, "Also fits" if place else "Best match")
    return HEALTHY
