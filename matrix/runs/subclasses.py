"""The subclasses that people write round a trainer. Only `blind` changes what a step would be."""

import contextlib
import copy
import functools
import sys
from typing import Any
from unittest import mock

import torch
import transformers
import trl

from .. import forks
from .settings import Run

_STOCK_TRAIN = transformers.Trainer.train
_PASSED_ON = [
    "training_step",
    "compute_loss",
    "_compute_loss",
    "_prepare_inputs",
    "_generate",
    "_generate_and_score_completions",
    "_get_per_token_logps_and_entropies",
    "_calculate_rewards",
]
_COPIED = {
    "own_loss": ("compute_loss", "_compute_loss"),
    "own_scoring": ("_get_per_token_logps_and_entropies",),
    "own_step": ("training_step",),
}


def _copying_its_batch(cls: Any) -> type:
    class Copying(cls):
        def _prepare_inputs(self, inputs: object) -> object:
            return copy.deepcopy(super()._prepare_inputs(inputs))

    return Copying


def _without_pixels(cls: Any) -> type:
    class Blind(cls):
        def _prepare_inputs(self, inputs: object) -> object:
            return {name: value for name, value in super()._prepare_inputs(inputs).items() if "pixel" not in name}

    return Blind


def _holding_train(cls: Any) -> type:
    """Unsloth keeps the function that `train` was before `apply()`."""
    return type("Holder", (cls,), {"train": _STOCK_TRAIN})


def _with_a_wrapped_loss(cls: Any) -> type:
    """The wrapper has TRL's name, and takes each loss twice."""

    @functools.wraps(cls._compute_loss)
    def twice(*args: Any) -> object:
        return (cls._compute_loss(*args) + cls._compute_loss(*args)) / 2

    return type("Wrapped", (cls,), {"_compute_loss": twice})


def _scoring_a_second_model(cls: Any) -> type:
    class Taught(cls):
        def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> object:
            teacher = copy.deepcopy(self.model).requires_grad_(False)  # a copy keeps TRL's fused head
            taught = super()._get_per_token_logps_and_entropies(teacher, *args, **kwargs)[0]
            own, *others = super()._get_per_token_logps_and_entropies(model, *args, **kwargs)
            return own + 0 * taught, *others

    return Taught


def _retrying(cls: Any) -> type:
    """The second micro-batch runs out of memory as its backward pass begins, and is tried again."""

    class Retrying(cls):
        tries = 0

        def _prepare_inputs(self, inputs: object) -> object:
            self.latest = self.latest if self.tries == 3 and self.model.training else super()._prepare_inputs(inputs)  # type: ignore[has-type]
            return self.latest

        def training_step(self, *args: Any, **kwargs: Any) -> object:
            self.tries += 1
            if self.tries == 2:
                failing = mock.patch.object(self.accelerator, "backward", side_effect=torch.OutOfMemoryError)
                with failing, contextlib.suppress(torch.OutOfMemoryError):
                    super().training_step(*args, **kwargs)
                self.tries += 1
            return super().training_step(*args, **kwargs)

    return Retrying


def put_a_copy_in_trls_place(run: Run) -> None:
    """Does as Unsloth does when it is imported."""
    original = getattr(trl, f"{run.trainer}Trainer")
    rebuilt = forks.rebuilt(original)
    for module in (trl, sys.modules[original.__module__]):
        setattr(module, original.__name__, rebuilt)


def subclass_for(run: Run, cls: type) -> type:
    if run.subclass in _COPIED:
        return forks.with_copies(filter(functools.partial(hasattr, cls), _COPIED[run.subclass]), cls)
    makers: dict[str, Any] = {
        "passes": functools.partial(forks.passing_on, _PASSED_ON),
        "copies_batch": _copying_its_batch,
        "holds_train": _holding_train,
        "blind": _without_pixels,
        "wraps_loss": _with_a_wrapped_loss,
        "second_model": _scoring_a_second_model,
        "retries": _retrying,
    }
    return makers[run.subclass](cls) if run.subclass in makers else cls
