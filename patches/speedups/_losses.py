"""Which of TRL's losses allow a batch to be cut up in another way. Only those that are listed here do."""

import inspect
from typing import Any

from vlfix._seams.trainers.parts import uses_liger
from vlfix._seams.trainers.specs import RLOO, spec_of
from vlfix._seams.upstream import Trainer

_LIBRARIES = ("trl.trainer.", "trl.extras.", "transformers.", "accelerate.", "torch.", "vlfix.")
_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
OF_THE_LOSS = ("loss_type", "top_entropy_quantile", "_entropy_bonus_enabled", "aux_loss_enabled", "beta")
"""The trainer's attributes that are read here."""


def _is_a_librarys(function: Any) -> bool:
    """Looks at the code of each wrapper, since `functools.wraps` gives anyone's function TRL's name."""
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or not str(function.__globals__.get("__name__")).startswith(_LIBRARIES):
        return False
    seam = vars(function).get("__vlfix__")
    beneath = seam.original if seam and seam.wrapper is function else vars(function).get("__wrapped__")
    return beneath is None or _is_a_librarys(beneath)


def is_trls_own(trainer: Trainer, *methods: str) -> bool:
    found = [each for owner in (trainer, type(trainer)) for name in methods if (each := getattr(owner, name, None))]
    return all(str(getattr(each, "__module__", "")).startswith(_LIBRARIES) and _is_a_librarys(each) for each in found)


def has_trls_step(trainer: Trainer) -> bool:
    """Says whether each micro-batch is scored once, and its loss then gets one backward pass.

    Anyone else's step may try a micro-batch again, or leave it out, after it has failed.
    """
    has_its_backward = _is_a_librarys(trainer.accelerator.backward)
    return has_its_backward and is_trls_own(trainer, "compute_loss", "_compute_loss", "training_step")


def _first(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def couples_its_rows(trainer: Trainer) -> str | None:
    """Returns why the loss is not a sum of one term for each row."""
    return _first(
        {
            "this loss_type takes a mean over each micro-batch": getattr(trainer, "loss_type", "grpo")
            not in _SUMS_OVER_ROWS,
            "top_entropy_quantile ranks the tokens of each micro-batch": getattr(trainer, "top_entropy_quantile", 1)
            < 1,
            "the entropy bonus is a mean over each micro-batch": getattr(trainer, "_entropy_bonus_enabled", False),
            "the experts are balanced over each micro-batch": getattr(trainer, "aux_loss_enabled", False),
            "Liger's loss is not proved": uses_liger(trainer),
            "the trainer has a loss of its own": not is_trls_own(trainer, "compute_loss", "_compute_loss"),
        }
    )


def compares_its_rows(trainer: Trainer) -> bool:
    """Says whether one row's term may depend on another's values, and not only on how many tokens that has."""
    is_ranked = getattr(trainer, "top_entropy_quantile", 1) < 1 or getattr(trainer, "aux_loss_enabled", False)
    return bool(is_ranked) or not is_trls_own(trainer, "compute_loss", "_compute_loss")


def has_a_kl_term(trainer: Trainer) -> bool:
    """RLOO's is part of the reward."""
    return bool(getattr(trainer, "beta", 0)) and spec_of(trainer) is not RLOO
