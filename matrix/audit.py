"""What the evidence says is wrong with vlfix, with the registry, or with itself. The rules name no cell."""

import collections
from collections.abc import Iterator

from vlfix._engine import registry
from vlfix._engine.releases import matches
from vlfix._lab.verdicts import BAD, CRASH, NOT_RUN, REFUSED, RIGHT

from . import plan, store
from .cells import PATCHED, STOCK, Cell
from .kinds import DEVICE, PROBES, RUNS, STEPS
from .stacks import Stack
from .store import Cells, Evidence

_SAME_ERROR = 80
"""The sizes in an error come later than this, or are the same."""
WAS_RIGHT = "was right"
"""The fact of a cell that an earlier library got right. It stays until the cell is right again, or is deleted."""


def _is_the_models_own(crash: Cell, cells: Cells) -> bool:
    """Says whether stock ends with this very error in another step of the family."""
    others = [cell for cell in cells.values() if (cell.side, *cell.key[:2]) == (STOCK, *crash.key[:2])]
    return any(cell.verdict == CRASH and cell.detail[:_SAME_ERROR] == crash.detail[:_SAME_ERROR] for cell in others)


def _may_stop(cell: Cell, cells: Cells) -> bool:
    """A whole step may be refused or crash, but only where stock fails too. On a device, those steps have a case."""
    stock, is_a_step = store.other_side(cells, cell, STOCK), cell.kind in (STEPS, RUNS, DEVICE) and cell.case
    if not is_a_step or not stock or stock.verdict in (RIGHT, NOT_RUN):
        return False
    return cell.verdict == REFUSED or (
        cell.verdict == CRASH and (stock.verdict == CRASH or _is_the_models_own(cell, cells))
    )


def has_worsened(before: Cell, now: Cell) -> bool:
    """A probe may rightly lose its cases on a stack, when its file changes."""
    if now.verdict == RIGHT:
        return False
    return (before.verdict == RIGHT or WAS_RIGHT in before.facts) and (now.kind, now.verdict) != (PROBES, NOT_RUN)


def complaint(cell: Cell, cells: Cells) -> str | None:
    """Judges a cell beside the others of its stack. Stock's is judged only for what `verify` says of it."""
    if cell.verdict == RIGHT and "verify" in cell.facts:
        return f"is right, and verify stops it: {', '.join(cell.facts['verify'])}"
    if cell.side == STOCK or cell.verdict == RIGHT:
        return None
    if cell.facts.get(WAS_RIGHT):
        return f"was right, and is now {cell.verdict}: {cell.detail}"
    stock = store.other_side(cells, cell, STOCK)
    if cell.verdict == NOT_RUN:
        return "runs on stock, and not with vlfix" if stock and stock.verdict == RIGHT else None
    on_stock = f", and stock's is {stock.verdict}" if stock else ""
    return None if _may_stop(cell, cells) else f"has the verdict {cell.verdict}{on_stock}: {cell.detail}"


def of_the_cells(stack: Stack, cells: Cells) -> Iterator[str]:
    for cell in cells.values():
        if found := complaint(cell, cells):
            yield f"{', '.join(filter(None, (str(stack), *cell.key)))}: {found}"


def showing(evidence: Evidence, fault_id: str) -> dict[Stack, Cell]:
    """Returns stock's cell on each stack that shows the fault."""
    cells = {stack: plan.probe(evidence[stack], fault_id, STOCK) for stack in evidence}
    return {stack: cell for stack, cell in cells.items() if cell and cell.verdict in BAD}


def _of_the_ranges(evidence: Evidence) -> Iterator[str]:
    for fault in registry.faults():
        shown = showing(evidence, fault.id)
        # A probe may meet a fault that it requires, where its own is absent. If that is not the cause, the patched
        # cell fails, since this fault's fix is not bound there.
        explained = {stack for name in fault.requires for stack in showing(evidence, name)}
        outside = [stack for stack in shown if not matches(fault.affects, stack.versions) and stack not in explained]
        yield from (f"{stack}: {fault.id} shows on stock outside its range" for stack in outside)
        yield from () if shown else [f"{fault.id} shows on no stack"]


def _of_the_classes(evidence: Evidence) -> Iterator[str]:
    for each in plan.classes(evidence):
        cells = {stack: plan.probe(evidence[stack], each.fault_id, PATCHED) for stack in each.stacks}
        verdicts = {cell.verdict: stack for stack, cell in cells.items() if cell}
        if len(verdicts) > 1:
            parts = " and ".join(f"{verdict} on {stack}" for verdict, stack in verdicts.items())
            yield f"a class of {each.fault_id} does not hold: it is {parts}"


def problems(evidence: Evidence) -> list[str]:
    """Judges the stored cells, whatever code they come from."""
    found = [problem for stack, cells in evidence.items() for problem in of_the_cells(stack, cells)]
    return [*found, *_of_the_ranges(evidence), *_of_the_classes(evidence)]


def gaps(evidence: Evidence) -> list[str]:
    found = []
    for stack, tasks in plan.due(evidence).items():
        counts = ", ".join(f"{kind} {n}" for kind, n in collections.Counter(task.kind for task in tasks).items())
        found.append(f"{stack}: these tasks have a missing or a stale cell: {counts}")
    return found


def check() -> int:
    evidence = plan.load()
    due, found = gaps(evidence), problems(evidence)
    print("\n".join([*due, *found]) or "Every cell is there, comes from the present code, and passes.")
    if due:
        print("`make evidence` runs what is due.")
    return int(bool(due or found))
