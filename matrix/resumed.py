"""A plain `Trainer` that saves a checkpoint and resumes from it. It needs no TRL, so every stack can run it."""

import json
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

import vlfix


class _Line(torch.nn.Linear):
    def forward(self, points: Any) -> Any:
        return {"loss": super().forward(points).square().mean()}


def train(folder: str, steps: int, resume: bool = False) -> Any:
    quiet: dict[str, Any] = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, max_steps=steps, save_steps=1, **quiet)
    trainer = transformers.Trainer(_Line(2, 1), arguments, train_dataset=[{"points": torch.ones(2)}] * 16)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def record_problem() -> str | None:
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
