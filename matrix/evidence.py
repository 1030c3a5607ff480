"""`make evidence`: runs the tasks that are due, and stores each as it ends."""

import concurrent.futures
import dataclasses
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import audit, crashes, environments, plan, provenance, stacks, store, suites, worker
from .cells import PATCHED, STOCK, Cell, Task
from .kinds import PROBES, RUNS, STEPS, WEIGHTS
from .shelf import shelf_of
from .stacks import Stack
from .store import Cells

_FOR_THE_CENSUS = ("timm", "scipy", "bitsandbytes")
"""Some towers need the first two."""
_GUESSED_SECONDS = {STEPS: 15.0, RUNS: 6.0, WEIGHTS: 3.0}
Job = tuple[Stack, list[Task]]
"""Tasks that share an environment, and so a worker."""


def _python(stack: Stack, kind: str) -> Path:
    if kind == RUNS:
        return suites.with_deepspeed(stack, "runs").python()
    return environments.build(stack, _FOR_THE_CENSUS if kind == STEPS else ())


def _last_words(log: str) -> str:
    """Returns the end of an error, without this machine's paths and hosts."""
    return re.sub(r"(https?:/)?(/[\w.@+-]+){2,}/?", "...", " ".join(log.strip().splitlines()[-3:]))[-400:]


def _with_their_shelves(due: Mapping[Stack, list[Task]], evidence: store.Evidence) -> dict[Stack, list[Task]]:
    """A release loads what the earlier ones have saved, so those run again if that is not on this machine."""
    found, later, wanted = dict(due), set[Task](), plan.wanted(evidence)
    for stack in reversed(stacks.one_for_each_minor_release()):
        tasks = found.get(stack, [])
        lacking = [t for t in wanted[stack] if t in later and not (shelf_of(t.subject) / stack.transformers).exists()]
        found[stack] = [*tasks, *(task for task in lacking if task not in tasks)]
        later |= {task for task in tasks if task.kind == WEIGHTS}
    return found


def _lanes(due: Mapping[Stack, list[Task]]) -> list[list[Job]]:
    """A lane's jobs run in turn. The longest lanes come first, so that all end together."""
    in_order: list[Job] = []
    lanes = [in_order]
    for stack in sorted(due, key=lambda stack: stack.order):
        for kinds in ([STEPS], [RUNS], {task.kind for task in due[stack]} - {STEPS, RUNS}):
            tasks = [task for task in due[stack] if task.kind in kinds]
            if WEIGHTS in kinds:
                in_order.append((stack, tasks))
            elif tasks:
                lanes.append([(stack, tasks)])
    return sorted(lanes, key=lambda lane: -sum(_GUESSED_SECONDS.get(t.kind, 0.5) for _, job in lane for t in job))


class Gathering:
    def __init__(self) -> None:
        self.evidence, self.failures = plan.load(), list[str]()
        self._lock, self._is_stopping, self._start = threading.Lock(), False, time.monotonic()

    def _save(self, stack: Stack, cells: Sequence[Cell]) -> None:
        self.evidence[stack] = {cell.key: cell for cell in cells}
        store.save(stack, cells)

    def _doubt_the_other_stacks(self, before: Cell, now: Cell) -> None:
        """A probe also rests on the lab. If stock's cell has moved though its file has not, the others must run too."""
        has_moved = (before.verdict, before.facts.get("harmed")) != (now.verdict, now.facts.get("harmed"))
        if has_moved and plan.is_current(before) and before.code != now.code:
            print(f"Stock's verdict on {now.subject} has moved, so it is due on every stack.", flush=True)
            for stack, cells in self.evidence.items():
                if (cell := cells.get(now.key)) and cell.code != now.code:
                    doubted = dataclasses.replace(cell, facts=cell.facts | {"probe": ""})
                    self._save(stack, list((cells | {now.key: doubted}).values()))

    def add(self, stack: Stack, task: Task, cells: list[Cell]) -> None:
        earlier: Cells = self.evidence[stack]
        for place, cell in enumerate(cells):
            if seen := cell.facts.pop("crashes", None):
                crashes.add(str(stack), seen)
            before = earlier.get(cell.key)
            if before and (cell.kind, cell.side) == (PROBES, STOCK):
                self._doubt_the_other_stacks(before, cell)
            if before and cell.side == PATCHED and audit.has_worsened(before, cell):
                cells[place] = dataclasses.replace(cell, facts=cell.facts | {audit.WAS_RIGHT: True})
        kept = [c for c in self.evidence[stack].values() if c.key[:2] != task[:2] or c.side not in task.sides]
        self._save(stack, [*kept, *cells])

    def _run_job(self, stack: Stack, tasks: list[Task]) -> None:
        left, start = list(tasks), time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                python, variables = _python(stack, tasks[0].kind), environments.variables(stack=stack)
                for task, cells in worker.cells_from(python, variables, tasks, log):
                    with self._lock:
                        self.add(stack, task, cells)
                    left.remove(task)
                    if self._is_stopping:
                        return
            except environments.InstallError as error:
                print(error, file=log)
            log.seek(0)
            self.failures += [f"{stack}: {len(left)} tasks did not run: {_last_words(log.read())}"] if left else []
        kinds = ", ".join(dict.fromkeys(task.kind for task in tasks))
        took = f"{len(tasks) - len(left)} of {len(tasks)} tasks in {time.monotonic() - start:.0f} s"
        print(f"[{(time.monotonic() - self._start) / 60:.1f} min] {stack} ({kinds}): {took}", flush=True)

    def _run_lane(self, lane: list[Job]) -> None:
        for job in lane:
            if not self._is_stopping:
                self._run_job(*job)

    def run(self, due: Mapping[Stack, list[Task]], jobs: int) -> None:
        due = _with_their_shelves(due, self.evidence)
        print(f"{sum(map(len, due.values()))} tasks to run, for the library {provenance.fingerprint()}", flush=True)
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            try:
                list(pool.map(self._run_lane, _lanes(due)))
            except KeyboardInterrupt:
                self._is_stopping = True
                sys.exit("Stopping. The same command goes on from here.")

    def drop_what_is_not_wanted(self) -> None:
        """A patched probe outside the sample stays for as long as it is of the present code."""
        for stack, tasks in plan.wanted(self.evidence).items():
            sides = {task[:2]: task.sides for task in tasks}
            cells = [cell for cell in self.evidence[stack].values() if cell.key[:2] in sides]
            self._save(stack, [cell for cell in cells if cell.side in sides[cell.key[:2]] or plan.is_current(cell)])
        for path in set(store.FOLDER.iterdir()) - set(map(store.path_of, self.evidence)):
            path.unlink()


def _named(evidence: store.Evidence, chosen: Sequence[Stack], words: Sequence[str]) -> dict[Stack, list[Task]]:
    wanted = plan.wanted(evidence)
    found = {
        stack: [t._replace(sides=(STOCK, PATCHED)) for t in wanted[stack] if not words or {*t[:2]} & set(words)]
        for stack in chosen or wanted
    }
    if unknown := set(words) - {word for tasks in found.values() for task in tasks for word in task[:2]}:
        raise SystemExit(f"These stacks have no kind, fault or family named {', '.join(sorted(unknown))}.")
    return found


def gather(chosen: Sequence[Stack] = (), only: Sequence[str] = (), jobs: int | None = None) -> int:
    """Runs what is due. With stacks, or with kinds and subjects, it runs those instead, whether due or not."""
    gathering, jobs = Gathering(), jobs or min(os.cpu_count() or 1, 8)
    if chosen or only:
        gathering.run(_named(gathering.evidence, chosen, only), jobs)
    else:
        last = None
        while not gathering.failures and (due := plan.next_round(gathering.evidence)) and due != last:
            gathering.run(last := due, jobs)
        if not gathering.failures:
            gathering.drop_what_is_not_wanted()
    found = [*gathering.failures, *audit.problems(gathering.evidence)]
    print("\n".join(found) or "Every stored cell passes.")
    return int(bool(found))
