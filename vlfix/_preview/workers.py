"""Reads rows in forked processes, so that nothing in the trainer, its data or the random state can move."""

import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

_Result = TypeVar("_Result")
Job = Callable[[int, int], Iterator[_Result]]
"""Gets a first place and a stride, and yields a result for each of those places."""


class WorkerDied(Exception):
    """A decoder may crash its process on a broken file."""


class _Worker(Generic[_Result]):
    def __init__(self, job: Job[_Result], first: int, stride: int) -> None:
        self._results, sending = multiprocessing.Pipe(duplex=False)
        if not hasattr(os, "fork"):
            raise RuntimeError("vlfix: this reads the rows in forked processes, which this system lacks. Use Linux.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of threads; a DataLoader forks beside the same ones
            self._pid = os.fork()
        if self._pid:
            sending.close()
            return
        try:
            self._results.close()
            _quieten()
            for result in job(first, stride):
                sending.send((result, None))  # a full pipe holds the worker back, which keeps memory flat
            sending.send((None, None))
        except Exception as error:
            sending.send((None, f"{type(error).__name__}: {error}"))
        finally:
            os._exit(0)

    def next(self) -> _Result | None:
        try:
            result, error = self._results.recv()
        except EOFError:
            raise WorkerDied from None
        if error:
            raise RuntimeError(f"vlfix: the trainer's data loader could not be set up. {error}")
        return result

    def stop(self) -> None:
        self._results.close()
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _quieten() -> None:
    import torch

    torch.set_num_threads(1)  # OpenMP's threads did not come along
    gc.freeze()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def in_order(
    job: Job[_Result], processes: int, if_it_dies: Callable[[int], _Result], resumes: bool
) -> Iterator[_Result]:
    """Yields the results for places 0, 1, 2 and on. Each process takes every so many of them."""
    workers = list[_Worker[_Result]]()
    try:
        workers.extend(_Worker(job, first, processes) for first in range(processes))
        for place in itertools.count():
            try:
                if (result := workers[place % processes].next()) is None:
                    return
                yield result
            except WorkerDied:
                yield if_it_dies(place)
                if not resumes:
                    return
                workers[place % processes].stop()
                workers[place % processes] = _Worker(job, place + processes, processes)
    finally:
        for worker in workers:
            worker.stop()
