"""A run that is stopped and resumed, against the run that never stopped. Its rollouts are really sampled."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from trl import GRPOTrainer

from vlfix._lab.case import relative_gap
from vlfix._lab.families import processor
from vlfix._lab.families.parts import FIRST_WORD
from vlfix._lab.installed_trl import needing_a_kernel
from vlfix._lab.models import Hardware, build
from vlfix._lab.steps.plan import adapters, reward_of
from vlfix._lab.steps.written import arguments, dataset, saved_model
from vlfix._seams.upstream import Module, Tensor


def weights(model: Module) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


def trainer_in(folder: str, family: str, adapter: str = "", **changes: object) -> object:
    """Builds a trainer that saves into this folder."""
    # `adapter` is "new", for one that the trainer makes, or "given", for one that is already on the model.
    model = build(family).from_pretrained(saved_model(family)).to(Hardware.device)
    transformers.set_seed(0)
    config = adapters(model, in_the_tower=False) if adapter else None
    if adapter == "given":
        import peft

        model, config = peft.get_peft_model(model, config), None
    settings = {
        "output_dir": folder,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "max_completion_length": 3,
    }
    settings |= {"generation_kwargs": {"suppress_tokens": list(range(FIRST_WORD))}, "save_strategy": "steps"}
    parts = {"train_dataset": dataset(), "eval_dataset": dataset((1, 1)), "processing_class": processor(family)}
    return GRPOTrainer(model, reward_of, arguments(**settings | changes), peft_config=config, **parts)


def _of_its_model(trainer: Any) -> Tensor:
    return weights(trainer.model)


def resume_error(
    make_trainer: Callable[[str], Any], step: int, weights_of: Callable[[Any], Tensor] = _of_its_model
) -> float:
    """Returns how far the two runs' weights end apart, over how far training moved them."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), needing_a_kernel():
        whole = make_trainer(folder)
        start = weights_of(whole)
        whole.train()
        end = weights_of(whole)
        resumed = make_trainer(folder)
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-{step}")
    return relative_gap(weights_of(resumed) - start, end - start)
