"""Judges many runs, each in a fork of one process that has made the imports."""

import contextlib
import gc
import importlib
import logging
import multiprocessing.connection
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import datasets
import torch
import transformers
import trl
from PIL import Image

from vlfix._engine import registry
from vlfix._engine.stack import detect
from vlfix._lab.ranks import renew_the_thread_pool
from vlfix._lab.verdicts import NOT_RUN

from ..stacks import NEWEST, Stack
from .judge import Verdict, judge, on_stock, prepare
from .settings import VALUES, Run
from .shrinking import shrunk

# Each is imported inside a step, and would be again in every fork.
_IMPORTED_LATE = (
    "torch._dynamo torch.distributed.checkpoint torch.distributed.fsdp torch.distributed.tensor "
    "accelerate.utils.fsdp_utils transformers.integrations.flash_attention peft wrapt vlfix._api vlfix._verify"
)
_OF_DEEPSPEED = "runtime.zero.stage3 runtime.zero.stage_1_and_2 module_inject.auto_ep_layer ops.triton_ops"


def warm_up() -> None:
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    registry.faults()
    for name in _IMPORTED_LATE.split():
        importlib.import_module(name)
    for name in VALUES["trainer"]:
        getattr(trl, f"{name}Trainer", None)
    with contextlib.suppress(ImportError):
        importlib.import_module("deepspeed").ops.__compatible_ops__  # noqa: B018  (it starts processes to find out)
        for name in _OF_DEEPSPEED.split():
            importlib.import_module(f"deepspeed.{name}")
    Image.init()
    gc.collect()
    gc.freeze()


def _send(sender: Any, judging: Callable[[Run], Verdict], run: Run) -> None:
    renew_the_thread_pool()
    sender.send(judging(run))


def verdicts(
    runs: Iterable[Run], jobs: int, judging: Callable[[Run], Verdict] = judge
) -> Iterator[tuple[Run, Verdict]]:
    """Yields them as they finish."""
    context, left = multiprocessing.get_context("fork"), iter(runs)
    running: dict[Any, tuple[Run, Any]] = {}
    while True:
        while len(running) < jobs and (run := next(left, None)):
            prepare(run)
            gc.freeze()
            receiver, sender = context.Pipe(duplex=False)
            running[receiver] = run, context.Process(target=_send, args=(sender, judging, run))
            running[receiver][1].start()
            sender.close()
        if not running:
            return
        finished: Any = multiprocessing.connection.wait(list(running))[0]
        run, process = running.pop(finished)
        try:
            yield run, finished.recv()
        except EOFError:
            yield run, Verdict(NOT_RUN, "the judge itself failed")
        process.join()


def report(run: Run, verdict: Verdict, judging: Callable[[Run], Verdict] = judge, shrinks: bool = True) -> str:
    """Words a failure, with the command that repeats it."""
    found = {run: verdict}

    def still_fails(candidate: Run) -> bool:
        found.update(verdicts([candidate], 1, judging))
        return found[candidate].kind == verdict.kind

    run, versions = shrunk(run, still_fails) if shrinks else run, detect()
    words = f"{'--stock ' if judging is on_stock else ''}{str(run) or 'ranks=one'}"
    stack = Stack(str(versions["transformers"]), versions["trl"])
    command = f'make runs {"" if stack == NEWEST else f"STACK={stack} "}ARGS="{words}"'
    return f"{verdict.kind}: {found[run].detail[:400]}\n    {command}"
