"""A few stacks on which, between them, every fault shows. CI runs the probes there."""

from vlfix._engine import registry
from vlfix._engine.releases import matches
from vlfix._lab.verdicts import BAD

from . import store
from .cells import STOCK
from .kinds import PROBES
from .stacks import MAIN, NEWEST, WITH_TENSORS, Stack, listed

NOT_ON_THE_NEWEST_TORCH = {"detached-casts"}
"""CI runs the newest stack on that torch, and the matrix on a pinned one."""


def _shown_on(stack: Stack) -> set[str]:
    shown = {cell.subject for cell in store.of_kind(store.load(stack), PROBES, STOCK) if cell.verdict in BAD}
    # Outside its range, a probe fails only by a fault that it requires.
    shown &= {fault.id for fault in registry.faults() if matches(fault.affects, stack.versions)}
    return shown - NOT_ON_THE_NEWEST_TORCH if stack == NEWEST else shown


def covering() -> dict[Stack, list[str]]:
    """Each chosen stack with the faults that it stands for. The main stacks come first: they are built anyway."""
    shown = {stack: _shown_on(stack) for stack in listed()}
    left, chosen = set().union(*shown.values()), {}
    preferred = [stack for stack in (*MAIN, WITH_TENSORS) if stack in shown]
    while left:
        useful = [stack for stack in shown if shown[stack] & left]
        stack = preferred.pop(0) if preferred else max(useful, key=lambda s: (not s.has_vllm, len(shown[s] & left)))
        if faults := shown[stack] & left:
            chosen[stack] = sorted(faults)
            left -= faults
    return chosen
