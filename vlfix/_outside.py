"""Other people's trainers and layers: the fixes follow a copy where they can, and say where they cannot."""

import contextlib
import weakref

from vlfix._coverage import can_harm_the_run, covered, features_of
from vlfix._engine import registry, selection
from vlfix._engine.call import Call
from vlfix._engine.messages import is_first_rank, warn
from vlfix._engine.records import EachClass, Wrap, bookkeeping
from vlfix._engine.report import FaultStatus
from vlfix._engine.seam import seam_at
from vlfix._seams import places
from vlfix._seams.models import is_built_in, is_model, submodules
from vlfix._seams.run import at_event
from vlfix._seams.towers import kinds_taken
from vlfix._seams.trainers.parts import bound_class_of, copy_of_the_rollout, unedited_copy_of
from vlfix._seams.trainers.specs import is_online, spec_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Trainer

_warned: "weakref.WeakKeyDictionary[Trainer, set[str]]" = weakref.WeakKeyDictionary()


def _follow_copies(trainer: Trainer) -> None:
    selection.rebind_displaced()
    selection.look_again_at(filter(is_built_in, set(map(type, submodules(trainer.model)))))
    if not is_online(trainer):
        return
    original = bound_class_of(trainer)
    if cls := copy_of_the_rollout(trainer):
        selection.follow_copy(original, cls, spec_of(trainer).method("rollout") or "")
    for method in [name for name in vars(original) if name != "__init__" and seam_at(original, name)]:
        if cls := unedited_copy_of(trainer, method):
            selection.follow_copy(original, cls, method)


def _left_open(trainer: Trainer, is_resumed: bool) -> list[FaultStatus]:
    """Returns the silent faults that can harm this run, and whose fixes it goes round or has made fail."""
    report = covered(trainer)
    faults = [
        fault
        for fault in registry.faults()
        if fault.kind == "wrong" and fault.feature in (None, *features_of(trainer, is_resumed))
    ]
    faults = [fault for fault in faults if report[fault.id].state in ("bypassed", "failed")]
    # A fault of the layers is only ever bypassed by a copy of a layer that has it.
    of_copies = [
        f for f in faults if report[f.id].state == "bypassed" and all(type(fix) is EachClass for fix in f.fixes)
    ]
    return [
        report[fault.id]
        for fault in faults
        if (fault in of_copies and not fault.harms) or can_harm_the_run(fault, trainer)
    ]


def _check_coverage(trainer: Trainer, is_resumed: bool = False) -> list[FaultStatus]:
    modules = submodules(trainer.model) if hasattr(trainer.model, "_modules") else []
    if not any(is_model(type(module)) for module in modules) or not hasattr(trainer.model, "config"):
        return []
    _follow_copies(trainer)
    left_open, told = _left_open(trainer, is_resumed), _warned.setdefault(trainer, set())
    ids_by_method: dict[str, list[str]] = {}
    for entry in [entry for entry in left_open if entry.state == "bypassed" and entry.id not in told]:
        ids_by_method.setdefault(entry.reason, []).append(entry.id)
        told.add(entry.id)
    if ids_by_method and is_first_rank():
        ways = "; ".join(f"{', '.join(ids)} (in {method})" for method, ids in ids_by_method.items())
        warn(
            f"this trainer runs its own code in place of what vlfix patches, so these silent faults are not fixed: "
            f"{ways}. That code may be right in a way of its own: check it with vlfix.verify(trainer), or have it call "
            "the method that it replaces. Naming a fault in `skip` silences this."
        )
    return left_open


def _when_built(call: Call, _: None) -> None:
    # A subclass's constructor has yet to finish, and may not have set all that is read here. The run looks again.
    with contextlib.suppress(AttributeError):
        _check_coverage(call.instance)


def _before_training(trainer: Trainer) -> None:
    left_open = _check_coverage(trainer, is_resumed=trainer.state.global_step > 0)
    if left_open and kinds_taken(trainer.model) and not state_of(trainer).what_moved:  # or else `verify` is armed
        from vlfix._verify.sentry import stop_at_their_signs

        stop_at_their_signs(trainer, left_open)


RECORD = bookkeeping(
    "the look at other people's trainers",
    Wrap(f"{TRAINER}.__init__", after=_when_built, place=places.Constructor.COVERAGE),
    at_event("on_train_begin", _before_training, places.Run.COVERAGE),
)
