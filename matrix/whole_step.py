"""One GRPO step with fixed weights, data, completions and settings, as the installed releases take it."""

from collections.abc import Callable

import torch
from trl import GRPOConfig

from vlfix._lab.case import relative_gap
from vlfix._lab.formula import step_beside_formula
from vlfix._lab.models import gradients
from vlfix._lab.training import RecordingTrainer
from vlfix._seams.upstream import Module

_SETTINGS = {"loss_type": "dr_grpo", "beta": 0.3, "temperature": 0.7, "gradient_checkpointing": True}
_SETTINGS |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
_LATER_DEFAULTS = {"use_bias_correction_kl": False}


def step_answer(family: str, load: Callable[[], Module]) -> list[float]:
    """The loss, two figures of the gradient that no order of the weights changes, and both gaps from the formula."""
    later = {name: value for name, value in _LATER_DEFAULTS.items() if name in GRPOConfig.__dataclass_fields__}
    model = load()
    trainer = RecordingTrainer(family, model=model, **_SETTINGS | later)  # type: ignore[arg-type]
    right_loss, policy = step_beside_formula(trainer, load)
    loss, gradient = trainer.state.log_history[-1]["train_loss"], trainer.recorder.steps[0]
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    figures = loss, gradient.norm(), gradient @ weights, loss - right_loss, relative_gap(gradient, gradients(policy))
    return [round(float(figure), 5) for figure in figures]
