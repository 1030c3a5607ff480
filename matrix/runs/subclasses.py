"""The subclasses that people write round a trainer. Only `blind` changes what a step would be."""

import copy
import functools
import sys
from typing import Any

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
    }
    return makers[run.subclass](cls) if run.subclass in makers else cls
