"""Which cells the evidence must hold, and which of those are due."""

import collections
import functools
import random
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vlfix._engine import registry
from vlfix._engine.patch import Patch
from vlfix._engine.records import PHASES, Fault
from vlfix._engine.releases import matches

from . import provenance, stacks, store
from .cells import PATCHED, STOCK, Cell, Key, Task
from .kinds import ON_EVERY_MINOR_RELEASE, PROBES, RUNS, SETUP, STEPS, WEIGHTS
from .stacks import Stack
from .store import Cells, Evidence

_SAMPLED_SHARE = 0.04
_RUNS_ON_THE_MAIN_STACK, _RUNS_ELSEWHERE = 60, 30
SETTING_UP = Task(SETUP, "")


def all_stacks() -> list[Stack]:
    """The generated runs take the newest stack on the newest torch."""
    return [*stacks.listed(), stacks.TODAY]


def load() -> dict[Stack, Cells]:
    return {stack: store.load(stack) for stack in all_stacks()}


def faults_of(stack: Stack) -> list[Fault]:
    """Also those whose range does not hold the stack, since only a probe can show that the range is right."""
    is_probed = not stack.latest_torch
    return [fault for fault in registry.faults() if is_probed and all(map(stack.versions.get, fault.affects))]


def probe(cells: Cells, fault_id: str, side: str) -> Cell | None:
    return cells.get(Key(PROBES, fault_id, "", side))


def found_by_setup(cells: Cells) -> Mapping[str, Any]:
    cell = cells.get(Key(SETUP, "", "", STOCK))
    return cell.facts if cell else {}


def is_current(cell: Cell | None) -> bool:
    if cell and (cell.kind, cell.side) == (PROBES, STOCK):
        return cell.facts.get("probe") == provenance.of_a_probe(cell.subject)
    return bool(cell and cell.code == provenance.fingerprint())


@functools.cache
def _targets(fault_id: str, versions: tuple[tuple[str, str], ...]) -> Hashable:
    """Returns what the fault binds on these releases, with the functions at each target."""
    fault = registry.fault_named(fault_id)
    if not matches(fault.affects, dict(versions)):
        return None
    fixes = Patch(fault, dict(versions), False, set()).fixes
    phases = [tuple(getattr(getattr(fix, name), "__qualname__", None) for name in PHASES) for fix in fixes]
    return tuple((fix.target, getattr(fix, "method", ""), names) for fix, names in zip(fixes, phases, strict=True))


@dataclass(frozen=True)
class Class:
    """The stacks on which a fault binds the same targets, and stock fails in the same way for the same families."""

    fault_id: str
    stacks: tuple[Stack, ...]
    """The last one runs for all."""

    def to_run(self) -> list[Stack]:
        """Each library draws another sample of the rest, which checks that the class holds."""

        def is_drawn(stack: Stack) -> bool:
            return random.Random(f"{provenance.fingerprint()} {self.fault_id} {stack}").random() < _SAMPLED_SHARE

        return [*filter(is_drawn, self.stacks[:-1]), self.stacks[-1]]


def classes(evidence: Evidence) -> list[Class]:
    members = collections.defaultdict[tuple[str, Hashable], list[Stack]](list)
    # vLLM's and DeepSpeed's stacks are the slowest, so they run for a class only if no other is in it.
    for stack in sorted(evidence, key=lambda stack: (not (stack.has_vllm or stack.deepspeed), stack.order)):
        versions = tuple(found_by_setup(evidence[stack]).get("versions", {}).items())
        for fault in faults_of(stack):
            if stock := probe(evidence[stack], fault.id, STOCK):
                # Another error or distance may be a second fault beside this one. Some fixes are bound only beside TRL.
                on_stock = stock.verdict, stock.detail, *stock.facts.get("harmed", ())
                members[fault.id, (_targets(fault.id, versions), bool(stack.trl), on_stock)].append(stack)
    return [Class(fault_id, tuple(found)) for (fault_id, _), found in members.items()]


def with_vlfix(evidence: Evidence) -> dict[tuple[Stack, str], Cell]:
    """Returns, for each stack and fault, its own patched cell, or else that of its class."""
    found = {}
    for each in classes(evidence):
        of_the_class = probe(evidence[each.stacks[-1]], each.fault_id, PATCHED)
        for stack in each.stacks:
            if cell := probe(evidence[stack], each.fault_id, PATCHED) or of_the_class:
                found[stack, each.fault_id] = cell
    return found


def _beside_the_probes(stack: Stack, cells: Cells) -> Iterator[Task]:
    families = found_by_setup(cells).get("families", [])
    yield SETTING_UP
    if stack in stacks.one_for_each_minor_release():
        yield from (Task(WEIGHTS, family) for family in ON_EVERY_MINOR_RELEASE if family in families)
    if stack in stacks.of_the_census():
        yield from (Task(STEPS, family) for family in families)
    if stack in stacks.with_generated_runs():
        count = _RUNS_ON_THE_MAIN_STACK if stack == stacks.TODAY else _RUNS_ELSEWHERE
        yield from (Task(RUNS, str(number)) for number in range(count))


def wanted(evidence: Evidence) -> dict[Stack, list[Task]]:
    patched = {(stack, each.fault_id) for each in classes(evidence) for stack in each.to_run()}
    tasks = {}
    for stack, cells in evidence.items():
        setting_up, *others = _beside_the_probes(stack, cells)
        sides = {f.id: (STOCK, PATCHED) if (stack, f.id) in patched else (STOCK,) for f in faults_of(stack)}
        tasks[stack] = [setting_up, *(Task(PROBES, *pair) for pair in sides.items()), *others]
    return tasks


def _is_done(task: Task, cells: list[Cell]) -> bool:
    if PATCHED not in task.sides:
        return any(cell.side == STOCK and is_current(cell) for cell in cells)
    patched = [cell for cell in cells if cell.side == PATCHED]
    # A probe has one cell for each side, and those may be of different runs.
    is_whole = len(cells) == 2 if task.kind == PROBES else all(cell.among == len(cells) for cell in patched)
    return bool(patched) and all(map(is_current, cells)) and is_whole


def due(evidence: Evidence) -> dict[Stack, list[Task]]:
    """Returns the wanted tasks that have a missing or a stale cell.

    Stock's side of a probe stands where a stack runs for its class. In the sample it runs again, to check the lab.
    """
    found: dict[Stack, list[Task]] = {}
    for_their_class = {(each.stacks[-1], each.fault_id) for each in classes(evidence)}
    for stack, tasks in wanted(evidence).items():
        cells, by_task = evidence[stack], collections.defaultdict(list)
        for cell in cells.values():
            by_task[cell.kind, cell.subject].append(cell)
        for task in [task for task in tasks if not _is_done(task, by_task[task[:2]])]:
            is_for_its_class = task.kind == PROBES and (stack, task.subject) in for_their_class
            stock_stands = is_for_its_class and is_current(probe(cells, task.subject, STOCK))
            found.setdefault(stack, []).append(task._replace(sides=(PATCHED,)) if stock_stands else task)
    return found


def next_round(evidence: Evidence) -> dict[Stack, list[Task]]:
    """The classes and a release's families come from stock's side, so that runs first on a new stack.

    Any other cell of stock's runs beside the patched ones. If it moves a class, that leaves another round.
    """
    left = due(evidence)
    new = [stack for stack in left if not found_by_setup(evidence[stack])]
    return {
        stack: [task._replace(sides=(STOCK,)) for task in left[stack] if task.kind in (SETUP, PROBES)] for stack in new
    } or left
