"""The probe of accumulation-scale."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab.case import Case, case, relative_gap


class _MeanOutput(torch.nn.Linear):
    def forward(self, points: Any) -> Any:
        return {"loss": super().forward(points).mean()}


def plain_trainer_error(micro_batches: int) -> float:
    """The gradient of each weight is 1, so one step of SGD moves it by the learning rate."""
    model = _MeanOutput(2, 1)
    before = model.weight.detach().clone()
    settings: Any = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": micro_batches, "max_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(folder, report_to="none", save_strategy="no", **settings)
        transformers.Trainer(model, arguments, train_dataset=[{"points": torch.ones(2)}] * micro_batches).train()
    return relative_gap(before - model.weight.detach(), torch.ones(1, 2))


def _accumulated(loss_type: str) -> float:
    """Measures accumulated steps against the same eight rows in one micro-batch."""
    from vlfix._lab.steps.written import WrittenStep  # it needs TRL

    whole = WrittenStep("llava", loss_type=loss_type).run()
    split = WrittenStep(
        "llava", loss_type=loss_type, per_device_train_batch_size=4, gradient_accumulation_steps=2
    ).run()
    return relative_gap(split.gradients[0], whole.gradients[0])


def cases() -> Iterator[Case]:
    if matches({"transformers": ">=5"}, detect()):
        yield case(plain_trainer_error, 2)
    if matches({"trl": ">=0.20"}, detect()):
        yield case(_accumulated, "grpo")
    if matches({"trl": ">=0.23"}, detect()):
        yield case(_accumulated, "dapo")
