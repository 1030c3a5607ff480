"""The fork server of one stack. `python -m matrix.worker` reads tasks, and prints each one's cells as it ends."""

import contextlib
import dataclasses
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from vlfix._lab.verdicts import CRASH, HANG

from . import provenance
from .cells import Cell, Task

_SECONDS_FOR_A_TASK = 900


def cells_from(
    python: Path | str, variables: Mapping[str, str], tasks: Sequence[Task], log: IO[str], seconds: float | None = None
) -> Iterator[tuple[Task, list[Cell]]]:
    """Starts a worker with this Python. If it dies or runs out of time, its unfinished tasks are left out."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
    with subprocess.Popen([python, "-m", __name__], env=variables, start_new_session=True, **pipes) as worker:
        assert worker.stdin and worker.stdout

        def end() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # with its forks, and the ranks that they have started

        timer = threading.Timer(threading.TIMEOUT_MAX if seconds is None else seconds, end)
        timer.start()
        try:
            with worker.stdin:
                json.dump(tasks, worker.stdin)
            for task, line in zip(tasks, worker.stdout, strict=False):
                yield task, [Cell(**fields) for fields in json.loads(line)]
        finally:
            timer.cancel()
            end()


def _kind(name: str) -> Any:
    return importlib.import_module(f"matrix.kinds.{name}")


def _process_of(task: Task) -> object:
    return _kind(task.kind).process_of(task.subject)


def _failed(task: Task, verdict: str, detail: str) -> list[Cell]:
    return [Cell("", side, verdict, detail[:200]) for side in task.sides]


def stamped(task: Task, cells: Sequence[Cell]) -> list[Cell]:
    from vlfix._lab.doctor import hardware

    source: dict[str, Any] = {"code": provenance.fingerprint(), "hardware": hardware()}
    source |= {"kind": task.kind, "subject": task.subject}
    return [dataclasses.replace(c, seconds=round(c.seconds, 2), among=len(cells), **source) for c in cells]


def _run(tasks: Sequence[Task], sender: Any) -> None:
    from vlfix._lab import doctor, ranks

    with doctor.test_bench():
        ranks.renew_the_thread_pool()
        for task in tasks:
            print(f"== {task.kind}: {task.subject}", file=sys.stderr, flush=True)
            try:
                sender.send(list(_kind(task.kind).cells(task.subject, task.sides)))
            except Exception as error:
                traceback.print_exc()
                sender.send(_failed(task, CRASH, f"{type(error).__name__}: {error}"))


def _in_one_process(tasks: list[Task]) -> Iterator[list[Cell]]:
    """If the process dies, its task has crashed, and another process takes the rest."""
    from vlfix._lab import ranks

    context: Any = multiprocessing.get_context(ranks.start_method())
    while tasks:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run, args=(tasks, sender))
        process.start()
        sender.close()
        try:
            while tasks:
                if not receiver.poll(_SECONDS_FOR_A_TASK):
                    yield _failed(tasks.pop(0), HANG, f"it took over {_SECONDS_FOR_A_TASK} seconds")
                    break
                yield receiver.recv()
                tasks.pop(0)
        except EOFError:
            yield _failed(tasks.pop(0), CRASH, "its process died")
        process.kill()
        process.join()


def _serve(tasks: list[Task], results: IO[str]) -> None:
    from vlfix._lab import doctor

    with doctor.test_bench():
        for name, of_the_kind in itertools.groupby(tasks, lambda task: task.kind):
            _kind(name).warm_up()
            gc.freeze()  # each trainer collects garbage, and would walk all that has been imported
            for _, group in itertools.groupby(of_the_kind, _process_of):
                together = list(group)
                for task, cells in zip(together, _in_one_process(list(together)), strict=True):
                    print(json.dumps([vars(cell) for cell in stamped(task, cells)]), file=results, flush=True)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # the default walks the heap again and again while torch is imported
    _results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print goes to the log
    _serve([Task(kind, subject, tuple(sides)) for kind, subject, sides in json.load(sys.stdin)], _results)
