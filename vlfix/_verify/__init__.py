"""`verify(trainer)`: checks the first step of the user's own run. It knows no model by name."""

import sys
from typing import Any

from vlfix import _settings
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault
from vlfix._seams.trainers.adapters import GRPO, AtTrainer, adapter_of
from vlfix._verify.verdicts import Verification, VerificationError

__all__ = ["Verification", "VerificationError", "verify"]


def verify(trainer: Any, *, on_failure: str = "raise") -> Verification:
    """Arm a check of the first step of `trainer.train()`, which runs before any weight changes.

    A failure raises `VerificationError` on every rank, or warns with `on_failure="warn"`. The object returned holds
    the checks once they have run.
    """
    if on_failure not in ("raise", "warn"):
        raise ValueError(f"`on_failure` takes 'raise' or 'warn', not {on_failure!r}")
    base = getattr(sys.modules.get(GRPO.module), GRPO.name, None)
    if base is None or not isinstance(trainer, base):
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(f"vlfix.verify takes an instance of trl.GRPOTrainer or of a subclass, and got {given}.")
    if not hasattr(base, str(GRPO.method("scoring"))):
        raise TypeError("vlfix.verify needs the GRPOTrainer of TRL 0.20 or later. Upgrade TRL, or run `vlfix doctor`.")
    if _settings.is_switched_off():
        return Verification()
    from vlfix._verify.first_step import FirstStep

    step = vars(trainer).get(FirstStep.ATTRIBUTE) or FirstStep(trainer, base)
    step.on_failure = on_failure
    return step.verification


def for_every_trainer(on_failure: str) -> Fault:
    """What `apply(verify=True)` binds, in the shape of a fault's record so that it is bound and undone like one."""

    def arm(call: Call, _: None) -> None:
        if adapter_of(call.instance) is GRPO:
            verify(call.instance, on_failure=on_failure)
        else:
            warn(f"this {type(call.instance).__name__} is patched, but will not be verified: that needs a GRPOTrainer.")

    fixes = [AtTrainer("constructor", after=arm)]
    return Fault(id="verify", kind="guard", trigger="", effect="", remedy="", affects={"trl": ">=0.20"}, fixes=fixes)
