"""Says, when training ends, what vlfix has done for that run."""

from collections import Counter

from vlfix._advice.harms import is_measured_right
from vlfix._engine import activity, selection
from vlfix._engine.call import Call
from vlfix._engine.messages import announce, is_first_rank
from vlfix._engine.records import Fault, Wrap, bookkeeping
from vlfix._engine.stack import detect
from vlfix._seams import places
from vlfix._seams.models import outermost_model
from vlfix._seams.run import at_event
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.loader import MENDED
from vlfix._seams.trainers.state import state_of
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Trainer

_WITH_TRL = {"trl": ">=0.20"}
_LOADER = "image-loading"


def _count_while_building(call: Call) -> object:
    before, result = activity.credits(), call.run()
    state_of(call.instance).acted = activity.credits() - before
    return result


def _begin(call: Call) -> None:
    """A resume loads its weights before the run's first event."""
    state_of(call.instance).acted_before_the_run = activity.credits()


def _begin_unless_begun(trainer: Trainer) -> None:
    if (state := state_of(trainer)).acted_before_the_run is None:
        state.acted_before_the_run = activity.credits()


def _credited(trainer: Trainer, acted: list[Fault]) -> list[Fault]:
    """Returns the silent faults that this stack has for this model."""
    silent = [fault for fault in acted if fault.kind == "wrong"]
    if not silent or (model := outermost_model(trainer.model)) is None:
        return silent
    subject, versions = Subject(model), detect()
    # A fault's `harms` would call the user's processor, and that a fix has acted says more than it could.
    return [fault for fault in silent if not is_measured_right(fault, subject, versions)]


def _say_what_acted(trainer: Trainer) -> None:
    state = state_of(trainer)
    counts = state.acted + (activity.credits() - (state.acted_before_the_run or Counter()))
    counts[_LOADER] = counts[MENDED]
    acted = [fault for fault in selection.patched_faults() if counts[fault.id] and fault.effect]
    if silent := _credited(trainer, acted):
        lines = [f"  {fault.id} (calls: {counts[fault.id]}): {fault.effect}" for fault in silent]
        announce("\n".join(["this run was mended. Each line says what stock does where that fault strikes:", *lines]))
    else:
        announce("no fix is known to have changed this run's numbers.")
    if others := [fault.id for fault in acted if fault.kind in ("crash", "waste")]:
        announce(f"these guards against crashes and waste took part: {', '.join(others)}.")
    if counts[MENDED]:
        announce("some images were laid on white or turned upright. Serve the model with vlfix.load_image.")


def _say_what_was_spared(trainer: Trainer) -> None:
    state = state_of(trainer)
    if any(fault.kind == "speed-up" for fault in selection.patched_faults()) and state.work_due:
        tokens, images = (state.work_spared[kind] / max(state.work_due[kind], 1) for kind in ("tokens", "images"))
        announce(f"the speed-ups left {tokens:.0%} of the tokens and {images:.0%} of the images uncomputed.")


def _close(trainer: Trainer) -> None:
    if is_first_rank():
        _say_what_acted(trainer)
        _say_what_was_spared(trainer)
    state = state_of(trainer)
    state.acted_before_the_run = None
    for counts in (state.acted, state.work_due, state.work_spared):
        counts.clear()


RECORD = bookkeeping(
    "the summary",
    AtTrainer("constructor", around=_count_while_building, place=places.Constructor.WHAT_ACTED, only_on=_WITH_TRL),
    Wrap(f"{TRAINER}.train", check=_begin, place=places.Run.WHAT_ACTED),
    at_event("on_train_begin", _begin_unless_begun, places.Run.WHAT_ACTED),
    at_event("on_train_end", _close, places.Run.WHAT_ACTED),
)
