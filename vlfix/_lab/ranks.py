"""Runs a function in fresh processes, with this one's fixes: on two ranks, or by itself."""

import concurrent.futures
import contextlib
import datetime
import os
import pickle
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from vlfix._engine import selection
from vlfix._engine.report import in_force
from vlfix._lab.case import Unavailable
from vlfix._lab.models import Hardware

_SECONDS_AT_REST = 3


class Hang(RuntimeError):
    """The ranks wait for each other, or for one that has finished."""


class _RestTimer:
    """Says for how long no rank has computed. A rank that only lacks a core is runnable, and so not at rest."""

    def __init__(self, pids: list[int]) -> None:
        self._processes, self._used, self._since = list(map(psutil.Process, pids)), 0.0, time.monotonic()

    def seconds(self) -> float:
        with contextlib.suppress(psutil.NoSuchProcess):
            used = sum(sum(process.cpu_times()[:2]) for process in self._processes)
            is_asleep = all(each.status() == psutil.STATUS_SLEEPING and not each.children() for each in self._processes)
            if not is_asleep or used - self._used > 0.2:  # gloo polls a little while it waits
                self._used, self._since = used, time.monotonic()
        return time.monotonic() - self._since


def _sharing_one_gpu(rank: int) -> dict[str, object]:
    """Returns the variables that let two ranks share one GPU."""
    # NCCL takes one rank to a GPU on each host, so the ranks pass for two hosts, and talk over loopback.
    place = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"rank{rank}"}
    return place | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


def _rank_main(
    rank: int, function: Callable[[int], Any], folder: Path, patched: list[str], patience: float, on_gpu: bool
) -> None:
    for stream in (1, 2):
        os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.stdout = sys.__stdout__  # vLLM needs a real file there
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    device = _sharing_one_gpu(rank) if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    os.environ.update({name: str(value) for name, value in (place | loopback | device).items()})
    Hardware.device = "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(1)
    if patched:
        selection.apply(only=patched)
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    store.set(str(rank), "here")
    store.wait(["0", "1"])  # a spawned rank may take long to import
    limit = datetime.timedelta(seconds=patience)
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=2, timeout=limit
    )
    (folder / f"{rank}.draft").write_bytes(pickle.dumps(function(rank)))
    (folder / f"{rank}.draft").replace(folder / f"{rank}.result")
    threading.Event().wait()  # the parent ends both ranks, since NCCL aborts one whose peer has left


def _last_words(log: Path) -> str:
    """Returns the telling end of a rank's log. NCCL's abort ends with a C++ stack, which says nothing of its cause."""
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines()]
    return next((line for line in reversed(lines) if line and not line.startswith(("frame #", "Exception raised"))), "")


def start_method() -> str:
    can_fork = sys.platform == "linux" and not torch.cuda.is_available() and torch.get_num_threads() == 1
    return "fork" if can_fork else "spawn"


def renew_the_thread_pool() -> None:
    """After a fork, torch builds it at its first use, and transformers' loading threads would race to do that."""
    torch.set_num_threads(torch.get_num_threads())


def _process_main(function: Callable[[], object], patched: list[str], device: str) -> object:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.stdout = sys.__stdout__
    renew_the_thread_pool()
    Hardware.device = device
    torch.backends.cudnn.allow_tf32 = False
    if patched:
        selection.apply(only=patched)
    return function()


def in_a_process(function: Callable[[], object]) -> Any:
    context = torch.multiprocessing.get_context(start_method())
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_process_main, function, in_force(selection.status()), Hardware.device).result()


def on_two_ranks(
    function: Callable[[int], Any],
    seconds: float = 180,
    patience: float = 30,
    on_gpu: bool = False,
    stops_at_rest: bool = False,
) -> list[Any]:
    """Returns each rank's result. `patience` is how long one rank waits for the other inside a collective.

    With `stops_at_rest`, ranks that have both stopped computing count as hung, however slow the machine is.
    """
    if not torch.distributed.is_available() or sys.platform == "win32":
        raise Unavailable("this torch cannot start gloo ranks")
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        patched = in_force(selection.status())
        arguments = (function, folder, patched, 4 * patience if on_gpu else patience, on_gpu)  # kernels compile
        ranks = torch.multiprocessing.start_processes(_rank_main, arguments, 2, join=False, start_method=start_method())
        results = [folder / f"{rank}.result" for rank in (0, 1)]
        rest = _RestTimer(ranks.pids())
        try:
            while not all(path.exists() for path in results):
                ranks.join(0.1)
                if time.monotonic() > deadline or (stops_at_rest and rest.seconds() > _SECONDS_AT_REST):
                    raise Hang("the ranks fell out of step, and one hung")
        except torch.multiprocessing.ProcessRaisedException as error:
            raise RuntimeError(re.split(r"\n  (?:.*\n  )*.*\n", str(error))[-1].strip()) from error  # after the frames
        except torch.multiprocessing.ProcessExitedException as error:  # gloo aborts on collectives that differ
            last_words = _last_words(folder / f"{error.error_index}.log")
            raise RuntimeError(f"the ranks fell out of step: {error}: {last_words}") from error
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return [pickle.loads(path.read_bytes()) for path in results]
