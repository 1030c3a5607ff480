"""`verify(trainer)`: checks the first step of the user's own run. It knows no model by name."""

import sys
from typing import Any

from vlfix import _settings
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.trainers.adapters import DISTILLATION, GRPO, ONLINE_DPO, AtTrainer, adapter_of
from vlfix._verify.verdicts import Verification, VerificationError

__all__ = ["Verification", "VerificationError", "verify"]


def verify(trainer: Any, *, on_failure: str = "raise") -> Verification:
    """Arm a check of the first step of `trainer.train()`, which runs before any weight changes.

    A failure raises `VerificationError` on every rank, or warns with `on_failure="warn"`. The object returned holds
    the checks once they have run.
    """
    if on_failure not in ("raise", "warn"):
        raise ValueError(f"`on_failure` takes 'raise' or 'warn', not {on_failure!r}")
    try:
        adapter = adapter_of(trainer)
    except StopIteration:
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(
            "vlfix.verify takes an instance of trl.GRPOTrainer, RLOOTrainer, DistillationTrainer or OnlineDPOTrainer, "
            f"or of a subclass, and got {given}."
        ) from None
    if not is_loaded_within("trl", ">=0.20" if adapter is GRPO else adapter.releases):
        first = "0.20" if adapter is GRPO else adapter.releases.partition(",")[0].lstrip(">=")
        raise TypeError(
            f"vlfix.verify needs the {adapter.name} of TRL {first} or later. Upgrade TRL, or run `vlfix doctor`."
        )
    if _settings.is_switched_off():
        return Verification()
    from vlfix._verify.first_step import FirstStep
    from vlfix._verify.other_trainers import DistillationStep, OnlineDpoStep

    kind = {DISTILLATION.name: DistillationStep, ONLINE_DPO.name: OnlineDpoStep}.get(adapter.name, FirstStep)
    step = vars(trainer).get(FirstStep.ATTRIBUTE) or kind(trainer, getattr(sys.modules[adapter.module], adapter.name))
    step.on_failure = on_failure
    return step.verification


def for_every_trainer(on_failure: str) -> Fault:
    """What `apply(verify=True)` binds, in the shape of a fault's record so that it is bound and undone like one."""

    def arm(call: Call, _: None) -> None:
        verify(call.instance, on_failure=on_failure)

    fixes = [AtTrainer("constructor", after=arm)]
    return Fault(id="verify", kind="guard", trigger="", effect="", remedy="", affects={"trl": ">=0.20"}, fixes=fixes)
