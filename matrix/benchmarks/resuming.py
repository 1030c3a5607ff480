"""A real model, stopped and resumed."""

from collections.abc import Iterator
from typing import Any

import vlfix
from vlfix._lab.resuming import resume_error

from . import smolvlm
from .measure import Row, row


def real_model() -> Iterator[Row]:
    def trainer(folder: str) -> Any:
        saving = {"output_dir": folder, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        sampling = {"max_completion_length": 4, "generation_kwargs": None}
        return smolvlm.trainer(False, learning_rate=1e-5, gradient_checkpointing=True, **saving | sampling)

    label = "A full fine-tune of SmolVLM-256M, resumed: its distance from the unbroken run, over how far that moved"
    vlfix.apply()
    yield row(label, resume_error(trainer, 1), "0")
