"""What every stack runs: every fix must bind there, and a plain `Trainer` must write and read `vlfix.json`."""

import importlib
import json
import platform
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

import vlfix
from vlfix._engine import selection, stack
from vlfix._lab import shrinking
from vlfix._lab.verdicts import RIGHT, WRONG

from ..cells import PATCHED, STOCK, Cell, Stopwatch
from .probes import process_of, warm_up

__all__ = ["cells", "process_of", "warm_up"]


class _Line(torch.nn.Linear):
    def forward(self, points: Any) -> Any:
        return {"loss": super().forward(points).square().mean()}


def train(folder: str, steps: int, resume: bool = False) -> Any:
    quiet: dict[str, Any] = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, max_steps=steps, save_steps=1, **quiet)
    trainer = transformers.Trainer(_Line(2, 1), arguments, train_dataset=[{"points": torch.ones(2)}] * 16)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def _record_problem() -> str | None:
    """What is wrong with `vlfix.json` here. It leaves nothing applied."""
    vlfix.undo()
    with TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            vlfix.apply(only=["frozen-tower"])
            train(folder, 1)
            fixes = json.loads(Path(folder, "checkpoint-1/vlfix.json").read_text())["fixes"]
            vlfix.apply(skip=["frozen-tower"], only=[])
            Path(folder, "checkpoint-1/rng_state.pth").unlink()  # old releases cannot load it with torch 2.6
            train(folder, 2, resume=True)
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:200]
        finally:
            vlfix.undo()
    told = sum("off now: frozen-tower." in str(warning.message) for warning in caught)
    return None if (fixes, told) == (["frozen-tower"], 1) else f"it lists {fixes}, and a resume warns {told} times"


def _binding_problem() -> str | None:
    """Imports each module that a fix waits for, and each whose classes a fix must pick."""
    vlfix.apply(speedups=True)
    awaited = {fix.module for patch in selection.all_patches() for fix in patch.waiting}
    for name in sorted({*awaited, *selection.expected_modules()}):
        if name.startswith(("transformers.", "trl.")) and not stack.lacks_module(name):
            importlib.import_module(name)
    failures = [f"{patch.fault.id}: {each.reason}" for patch in selection.all_patches() for each in patch.failures]
    return "; ".join(failures)[:400] or None


def cells(_: str, sides: Sequence[str]) -> Iterator[Cell]:
    watch, versions = Stopwatch(), {name: version for name, version in stack.detect().items() if version}
    facts = {"versions": versions | {"python": platform.python_version()}, "families": list(shrinking.architectures())}
    yield Cell("", STOCK, RIGHT, facts=facts, seconds=watch.lap())
    for name, check in {"binding": _binding_problem, "vlfix.json": _record_problem}.items() if PATCHED in sides else ():
        problem = check()
        yield Cell(name, PATCHED, WRONG if problem else RIGHT, problem or "", seconds=watch.lap())
