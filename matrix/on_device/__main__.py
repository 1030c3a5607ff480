"""Runs the stages one after another, and each stage's checks in several processes at once."""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vlfix._lab.verdicts import BAD, CRASH, NOT_RUN, OK

from .. import provenance
from ..environments import ROOT
from .record import Record
from .stages import Check, stages

_DEVICES = ("cuda", "cpu")


def _end(process: subprocess.Popen[str]) -> None:
    """Ends a worker, with the ranks that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _work(record: Record, stage: str, names: list[str], deadline: float) -> None:
    """Makes these checks in one process. If that dies, its check has crashed, and another takes the rest."""
    log = record.path.with_suffix(f".{stage}.log")
    while names and time.monotonic() < deadline:
        command = [sys.executable, "-m", "matrix.on_device.worker", stage, *names]
        with (
            log.open("a") as errors,
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True
            ) as worker,
        ):
            (timer := threading.Timer(deadline - time.monotonic(), _end, [worker])).start()
            try:
                while names and worker.stdout and (line := worker.stdout.readline()):
                    record.add(stage, names.pop(0), json.loads(line))
            finally:
                timer.cancel()
                _end(worker)
        if names and time.monotonic() < deadline:
            record.add(stage, names.pop(0), {"verdict": CRASH, "detail": f"its process died; see {log.name}"})
    for name in names:
        record.add(stage, name, {"verdict": NOT_RUN, "detail": "the stage's time was up before it ended"})


def _run_stage(record: Record, stage: str, checks: Sequence[Check], options: argparse.Namespace) -> bool:
    """Says whether the stage ended in time."""
    deadline, due = time.monotonic() + 60 * options.minutes, []
    for check in checks:
        missing = [package for package in check.packages if not importlib.util.find_spec(package)]
        if missing := missing + ["a GPU"] * (check.needs_a_gpu and options.device == "cpu"):
            record.add(stage, check.name, {"verdict": NOT_RUN, "detail": f"it needs {' and '.join(missing)}"})
        else:
            due.append(check)
    together = [check.name for check in due if not check.is_apart]
    shares = [together[start :: options.jobs] for start in range(options.jobs)]
    shares += [[check.name] for check in due if check.is_apart]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda names: _work(record, stage, names, deadline), shares))
    return time.monotonic() < deadline


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run" if (ROOT / "run").exists() else "make test-gpu")
    parser.add_argument("stages", nargs="*", help=f"some of {', '.join(stages())}; all of them by default")
    parser.add_argument("--device", choices=_DEVICES, default=os.environ.get("DEVICE") or "cuda")
    parser.add_argument("--list", action="store_true", help="print the stages and their checks")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit of each stage")
    parser.add_argument("--only", action="append", help="only the checks whose name holds this")
    parser.add_argument("--skip", action="append", default=[], help="none whose name holds this")
    parser.add_argument("--results", type=Path, default=ROOT / "results", help="a folder for the record and the logs")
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
    options.results.mkdir(parents=True, exist_ok=True)
    record = Record(options.results, options.device, provenance.fingerprint())
    late = [stage for stage, checks in chosen.items() if not _run_stage(record, stage, checks, options)]
    counts = Counter(record.stages[stage][check.name]["verdict"] for stage, own in chosen.items() for check in own)
    failed = sum(counts[verdict] for verdict in BAD)
    print(f"{counts[OK]} checks passed, {failed} failed and {counts[NOT_RUN]} were not run. See {record.path}.")
    if late:
        print(f"The time was up in {', '.join(late)}. Give more with --minutes.")
    return 1 if failed else 2 if late or not counts[OK] else 0


sys.exit(main())
