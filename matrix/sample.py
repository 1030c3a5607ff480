"""A few stacks on which, between them, every fault shows. CI runs the probes there."""

import json
from pathlib import Path

from vlfix._lab.verdicts import BAD

from . import releases
from .stacks import MAIN, NEWEST, WITH_TENSORS, Stack

_NOT_ON_THE_NEWEST_TORCH = {"detached-casts"}
"""CI runs the newest stack on that torch, and the matrix on a pinned one."""


def _shown_on(stack: Stack) -> set[str]:
    path = Path(__file__).with_name("results") / f"{stack.name}.json"
    cells = json.loads(path.read_text()).get("faults", {}) if path.exists() else {}
    shown = {name for name, cell in cells.items() if cell["stock"]["verdict"] in BAD}
    return shown - _NOT_ON_THE_NEWEST_TORCH if stack == NEWEST else shown


def covering() -> dict[Stack, list[str]]:
    """Each chosen stack with the faults that it stands for. The main stacks come first: they are built anyway."""
    shown = {stack: _shown_on(stack) for stack in releases.listed()}
    left, chosen = set().union(*shown.values()), {}
    preferred = [stack for stack in (*MAIN, WITH_TENSORS) if stack in shown]
    while left:
        useful = [stack for stack in shown if shown[stack] & left]
        stack = preferred.pop(0) if preferred else max(useful, key=lambda s: (not s.has_vllm, len(shown[s] & left)))
        if faults := shown[stack] & left:
            chosen[stack] = sorted(faults)
            left -= faults
    return chosen
