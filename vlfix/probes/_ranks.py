"""Runs a function on two gloo ranks, on the CPU, within a time limit."""

import contextlib
import datetime
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import vlfix

from ._case import Unavailable
from ._models import Hardware


def _rank_main(function: Callable[[int], Any], rank: int, folder: Path, patched: list[str], patience: float) -> None:
    for stream in (1, 2):
        os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    os.environ.update({name: str(value) for name, value in (place | loopback).items()}, CUDA_VISIBLE_DEVICES="")
    Hardware.device = "cpu"
    torch.set_num_threads(1)
    try:
        if patched:
            vlfix.apply(only=patched)
        store = torch.distributed.FileStore(str(folder / "store"), 2)
        store.set(str(rank), "here")
        store.wait(["0", "1"])  # a spawned rank may take long to import
        limit = datetime.timedelta(seconds=patience)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank)))
        with contextlib.suppress(RuntimeError):
            torch.distributed.barrier()
    except Exception as error:
        traceback.print_exc()
        (folder / f"{time.monotonic():020.6f}.error").write_text(f"{type(error).__name__}: {error}")
    os._exit(0)


def on_two_ranks(function: Callable[[int], Any], seconds: float = 180, patience: float = 30) -> list[Any]:
    """Each rank's result. `patience` is how long one rank waits for the other inside a collective."""
    if not torch.distributed.is_available() or sys.platform == "win32":
        raise Unavailable("this torch cannot start gloo ranks")
    can_fork = sys.platform == "linux" and not torch.cuda.is_available() and torch.get_num_threads() == 1
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    patched = [fault.id for fault in vlfix.status() if fault.state in ("applied", "pending")]
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        ranks = [context.Process(target=_rank_main, args=(function, r, folder, patched, patience)) for r in (0, 1)]
        try:
            for rank in ranks:
                rank.start()
            while any(r.is_alive() for r in ranks) and time.monotonic() < deadline and not any(folder.glob("*.error")):
                time.sleep(0.02)
            time.sleep(0.02)
        finally:
            for rank in [rank for rank in ranks if rank.pid]:
                rank.kill()
                rank.join()
        errors, results = sorted(folder.glob("*.error")), sorted(folder.glob("*.result"))
        if errors or len(results) < 2:
            logs = "\n".join(log.read_text(errors="replace")[-3000:] for log in sorted(folder.glob("*.log")))
            cause = errors[0].read_text() if errors else "the ranks fell out of step, and one hung or died"
            raise RuntimeError(cause) from RuntimeError(logs)
        return [pickle.loads(result.read_bytes()) for result in results]
