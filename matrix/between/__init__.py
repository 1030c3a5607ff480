"""`make between`: the popular families, with the same weights, on every minor release of transformers."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import environments, provenance
from ..stacks import Stack

_RESULTS = Path(__file__).with_name("results.json")
_SHELF = environments.HOME / "between"
"""What each release has saved, for the later ones to load."""
Entries = dict[str, dict[str, Any]]


def listed() -> list[Stack]:
    lines = Path(__file__).with_name("stacks.txt").read_text().splitlines()
    return [Stack.parse(line) for line in lines if not line.startswith("#")]


def load() -> dict[str, Entries]:
    """Returns each stack's entries, by family."""
    found: dict[str, Entries] = {}
    for key, entry in (json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}).items():
        stack, family = key.split()
        found.setdefault(stack, {})[family] = entry
    return found


def _save(found: dict[str, Entries]) -> None:
    lines = [
        f' "{stack} {family}": {json.dumps(entry)}'
        for stack in map(str, listed())
        for family, entry in found.get(stack, {}).items()
    ]
    _RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def run(releases: Sequence[str], families: Sequence[str] = ()) -> int:
    """Runs the stacks of these transformers releases, or else those that have no result from the present code."""
    stacks, source = listed(), provenance.current()
    if unknown := set(releases) - {stack.transformers for stack in stacks}:
        raise SystemExit(f"matrix/between/stacks.txt does not list {', '.join(sorted(unknown))}.")
    if not releases and not families and not provenance.is_current(*load().get(str(stacks[0]), {}).values()):
        shutil.rmtree(_SHELF, ignore_errors=True)
    _SHELF.mkdir(parents=True, exist_ok=True)
    last = max((place for place, stack in enumerate(stacks) if stack.transformers in releases), default=len(stacks))
    for stack in stacks[: last + 1]:
        shelved, entries = _SHELF / stack.name, load().get(str(stack), {})
        if releases:
            is_due = stack.transformers in releases
        else:
            is_due = bool(families) or not provenance.is_current(*entries.values())
        if not is_due and shelved.exists():
            continue
        print(stack, flush=True)
        command = [str(environments.build(stack)), "-m", "matrix.between.cell", str(_SHELF), *families]
        variables = environments.variables() | {"TRITON_INTERPRET": "1"}  # for the scoring kernel of TRL 1.15
        done = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE, text=True)
        new = {family: source | entry for family, entry in json.loads(done.stdout.splitlines()[-1]).items()}
        _save(load() | {str(stack): entries | new})
        shelved.touch()
    from .audit import problems

    print("\n".join(found := problems(load())) or "With vlfix, every release gives the same answers.")
    return int(bool(found))
