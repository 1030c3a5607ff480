"""Runs the stages one after another, and each stage's checks in several processes at once."""

import argparse
import concurrent.futures
import importlib.util
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vlfix._engine.stack import detect
from vlfix._lab.doctor import hardware
from vlfix._lab.verdicts import NOT_RUN

from .. import audit, provenance, store, worker
from ..cells import PATCHED, STOCK, Cell, Task
from ..environments import ROOT
from ..kinds import DEVICE
from ..stacks import Stack
from .stages import Check, stages

_DEVICES = ("cuda", "cpu")
_PASSED, _FAILED = "passed", "failed"


class _Results:
    """The cells of one device and stack. Those that earlier stages have saved for this hardware and code stay."""

    def __init__(self, folder: Path) -> None:
        versions = detect()
        self._stack, self.folder = Stack(str(versions["transformers"]), versions["trl"]), folder
        self._cells, self._lock = store.load(self._stack, folder), threading.Lock()
        self.path, self.outcomes = store.path_of(self._stack, folder), Counter[str]()
        if any((cell.code, cell.hardware) != (provenance.fingerprint(), hardware()) for cell in self._cells.values()):
            self.path.rename(self.path.with_suffix(f".{int(self.path.stat().st_mtime)}.jsonl"))
            self._cells = {}
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, task: Task, cells: Sequence[Cell]) -> None:
        sides = {cell.side: cell for cell in cells}
        patched, stock = sides[PATCHED], sides.get(STOCK)
        on_stock = f"; on stock: {stock.verdict}" if stock and stock.verdict != NOT_RUN else ""
        complaint = audit.complaint(patched, {cell.key: cell for cell in cells})
        outcome = NOT_RUN if patched.verdict == NOT_RUN else _FAILED if complaint else _PASSED
        with self._lock:
            print(": ".join(filter(None, (task.subject, patched.verdict + on_stock, patched.detail))), flush=True)
            self.outcomes[outcome] += 1
            self._cells = {key: cell for key, cell in self._cells.items() if key[:2] != task[:2]}
            self._cells |= {cell.key: cell for cell in cells}
            store.save(self._stack, self._cells.values(), self.folder)

    def leave_out(self, task: Task, reason: str) -> None:
        self.add(task, worker.stamped(task, [Cell("", PATCHED, NOT_RUN, reason)]))


def _work(results: _Results, stage: str, tasks: list[Task], deadline: float) -> bool:
    """Says whether the worker made all of these checks."""
    left, log = list(tasks), results.folder / f"{stage}.log"
    with log.open("a") as errors:
        for task, cells in worker.cells_from(sys.executable, os.environ, tasks, errors, deadline - time.monotonic()):
            results.add(task, cells)
            left.remove(task)
    is_late = time.monotonic() >= deadline
    for task in left:
        results.leave_out(task, "the stage's time was up before it ended" if is_late else f"see {log.name}")
    return not left


def _run_stage(results: _Results, stage: str, checks: Sequence[Check], options: argparse.Namespace) -> bool:
    """Says whether the stage came to its end."""
    deadline, due = time.monotonic() + 60 * options.minutes, []
    for check in checks:
        task = Task(DEVICE, f"{stage}: {check.name}", (PATCHED,))
        missing = [package for package in check.packages if not importlib.util.find_spec(package)]
        missing += ["a GPU"] if check.needs_a_gpu and options.device == "cpu" else []
        if missing:
            results.leave_out(task, f"it needs {' and '.join(missing)}")
        else:
            due.append(task)
    shares = [due[start :: options.jobs] for start in range(min(options.jobs, len(due)))]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        return all(list(pool.map(lambda tasks: _work(results, stage, tasks, deadline), shares)))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run" if (ROOT / "run").exists() else "make test-gpu")
    parser.add_argument("stages", nargs="*", help=f"some of {', '.join(stages())}; all of them by default")
    parser.add_argument("--device", choices=_DEVICES, default=os.environ.get("DEVICE") or "cuda")
    parser.add_argument("--list", action="store_true", help="print the stages and their checks")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit of each stage")
    parser.add_argument("--only", action="append", help="only the checks whose name holds this")
    parser.add_argument("--skip", action="append", default=[], help="none whose name holds this")
    parser.add_argument("--results", type=Path, default=ROOT / "results", help="a folder for the cells and the logs")
    options = parser.parse_intermixed_args()
    options.device = next((word for word in options.stages if word in _DEVICES), options.device)
    options.stages = [word for word in options.stages if word not in _DEVICES] or list(stages())
    if unknown := [name for name in options.stages if name not in stages()]:
        parser.error(f"there is no stage {unknown[0]!r}; the stages are {', '.join(stages())}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def _is_chosen(name: str, options: argparse.Namespace) -> bool:
    return any(part in name for part in options.only or [""]) and not any(part in name for part in options.skip)


def main() -> int:
    options = _options()
    chosen = {stage: [each for each in stages()[stage] if _is_chosen(each.name, options)] for stage in options.stages}
    if options.list:
        print("\n".join(f"{stage}: {check.name}" for stage, checks in chosen.items() for check in checks))
        return 0
    paths = [ROOT, ROOT / "tests/support", *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONPATH=os.pathsep.join(map(str, paths)))
    if options.device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", DS_ACCELERATOR="cpu")
    elif not (importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()):
        print("The GPU tests did not run: torch sees no GPU here. With DEVICE=cpu they run what a CPU can.")
        return 2
    results = _Results(options.results / options.device)
    cut_short = [stage for stage, checks in chosen.items() if not _run_stage(results, stage, checks, options)]
    passed, failed, not_run = (results.outcomes[word] for word in (_PASSED, _FAILED, NOT_RUN))
    print(f"{passed} checks passed, {failed} failed and {not_run} were not run. See {results.path}.")
    if cut_short:
        print(f"These stages did not come to their end: {', '.join(cut_short)}. --minutes gives each more time.")
    return 1 if failed else 2 if cut_short or not passed else 0


sys.exit(main())
