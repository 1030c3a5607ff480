"""Which of TRL's losses allow a batch to be cut up in another way. Only those that are listed here do."""

from vlfix._seams.trainers.parts import bound_class_of, replacing_class, uses_liger
from vlfix._seams.trainers.specs import RLOO, spec_of
from vlfix._seams.upstream import Trainer

_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
OF_THE_LOSS = ("loss_type", "top_entropy_quantile", "_entropy_bonus_enabled", "aux_loss_enabled", "beta")
"""The trainer's attributes that are read here."""


def is_trls_own(trainer: Trainer, *methods: str) -> bool:
    found = [getattr(owner, name, None) for owner in (trainer, type(trainer)) for name in methods]
    return all(str(getattr(each, "__module__", "")).startswith(("trl.trainer.", "vlfix.")) for each in found if each)


def has_trls_step(trainer: Trainer) -> bool:
    """Says whether each micro-batch is scored once, and its loss then gets one backward pass."""
    is_replaced = replacing_class(trainer, "training_step", bound_class_of(trainer))
    return is_trls_own(trainer, "compute_loss", "_compute_loss") and not is_replaced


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


def has_a_kl_term(trainer: Trainer) -> bool:
    """RLOO's is part of the reward."""
    return bool(getattr(trainer, "beta", 0)) and spec_of(trainer) is not RLOO
