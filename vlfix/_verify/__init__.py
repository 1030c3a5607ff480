"""`verify`: checks the first step of the user's own run, at the level of the model. It knows no model by name."""

import sys
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vlfix import _settings
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap, bookkeeping
from vlfix._seams import places
from vlfix._seams.run import at_event
from vlfix._seams.training import TRAINER
from vlfix._verify.verdicts import Verification, VerificationError

if TYPE_CHECKING:
    from vlfix._verify.first_step import FirstStep

__all__ = ["Verification", "VerificationError", "verify"]

_armed: "weakref.WeakKeyDictionary[Any, weakref.ref[FirstStep]]" = weakref.WeakKeyDictionary()
"""Each trainer that has been armed. Its hooks keep the step alive until that is done."""


def _is_a(given: object, module: str, name: str) -> bool:
    return isinstance(given, getattr(sys.modules.get(module), name, ()))


def is_a_trainer(given: object) -> bool:
    return _is_a(given, "transformers.trainer", "Trainer")


def verify(trainer: Any, batch: Mapping[str, Any] | None = None, *, on_failure: str = "raise") -> Verification:
    """Arms a check of the first step of `trainer.train()`, which ends before any weight changes.

    It takes any `transformers.Trainer`. Without one, pass a model and the keyword arguments of its `forward`, and the
    checks run at once. A failure raises `VerificationError` on every rank, or warns with `on_failure="warn"`. The
    object returned holds the checks once they have run.
    """
    if on_failure not in ("raise", "warn"):
        raise ValueError(f"`on_failure` takes 'raise' or 'warn', not {on_failure!r}")
    has_a_batch = _is_a(trainer, "torch.nn", "Module") and hasattr(batch, "items")
    if not has_a_batch and not (is_a_trainer(trainer) and batch is None):
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(
            "vlfix.verify takes an instance of trl.GRPOTrainer or of any other transformers.Trainer, or a model and a "
            f"dict of its inputs. It got {given}, and {'no batch' if batch is None else f'a {type(batch).__name__}'}."
        )
    if _settings.is_switched_off():
        return Verification()
    if batch is not None:
        from vlfix._verify.one_batch import verify_batch

        return verify_batch(trainer, dict(batch.items()), on_failure)
    (step := arm(trainer)).on_failure = on_failure
    return step.verification


def arm(trainer: Any) -> "FirstStep":
    """Returns the check of the trainer's next step, which may have been armed already."""
    from vlfix._verify.first_step import FirstStep

    step = _armed[trainer]() if trainer in _armed else None
    step = FirstStep(trainer, "raise") if step is None or step.is_done else step
    _armed[trainer] = weakref.ref(step)
    return step


def for_every_trainer(on_failure: str) -> Fault:
    """Returns the hooks that `apply(verify=True)` binds."""

    def arm_once(trainer: Any) -> None:
        if trainer not in _armed:
            verify(trainer, on_failure=on_failure)

    def when_called(call: Call, _: None = None) -> None:
        arm_once(call.instance)

    # The last two reach a trainer that was built before `apply()`: before it resumes, and whatever its `train` is.
    return bookkeeping(
        "verify",
        Wrap(f"{TRAINER}.__init__", after=when_called, place=places.Constructor.VERIFY),
        Wrap(f"{TRAINER}.train", check=when_called, place=places.Run.VERIFY),
        at_event("on_train_begin", arm_once, places.Run.VERIFY),
    )
