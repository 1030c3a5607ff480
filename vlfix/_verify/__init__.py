"""`verify(trainer)`: checks the first step of the user's own run. It knows no model by name."""

import sys
from typing import Any

from vlfix import _settings
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, bookkeeping
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.specs import DISTILLATION, GRPO, ONLINE_DPO, find_spec
from vlfix._verify.verdicts import Verification, VerificationError

__all__ = ["Verification", "VerificationError", "verify"]


def verify(trainer: Any, *, on_failure: str = "raise") -> Verification:
    """Arms a check of the first step of `trainer.train()`, which runs before any weight changes.

    A failure raises `VerificationError` on every rank, or warns with `on_failure="warn"`. The object returned holds
    the checks once they have run.
    """
    if on_failure not in ("raise", "warn"):
        raise ValueError(f"`on_failure` takes 'raise' or 'warn', not {on_failure!r}")
    if (spec := find_spec(trainer)) is None:
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(
            "vlfix.verify takes an instance of trl.GRPOTrainer, RLOOTrainer, DistillationTrainer or OnlineDPOTrainer, "
            f"or of a subclass, and got {given}."
        )
    if not is_loaded_within("trl", ">=0.20" if spec is GRPO else spec.releases):
        first = "0.20" if spec is GRPO else spec.releases.partition(",")[0].lstrip(">=")
        raise TypeError(
            f"vlfix.verify needs the {spec.name} of TRL {first} or later. Upgrade TRL, or run `vlfix doctor`."
        )
    if _settings.is_switched_off():
        return Verification()
    from vlfix._verify.first_step import FirstStep
    from vlfix._verify.other_trainers import DistillationStep, OnlineDpoStep

    kind = {DISTILLATION.name: DistillationStep, ONLINE_DPO.name: OnlineDpoStep}.get(spec.name, FirstStep)
    step = vars(trainer).get(FirstStep.ATTRIBUTE) or kind(trainer, getattr(sys.modules[spec.module], spec.name))
    step.on_failure = on_failure
    return step.verification


def for_every_trainer(on_failure: str) -> Fault:
    """Returns the hook that `apply(verify=True)` binds."""

    def arm(call: Call, _: None) -> None:
        verify(call.instance, on_failure=on_failure)

    return bookkeeping("verify", AtTrainer("constructor", after=arm), affects={"trl": ">=0.20"})
