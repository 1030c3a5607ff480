"""Stops a run at `train()` if TRL has moved something that a fix needs, and that fix's fault can harm the run."""

from vlfix._coverage import can_harm_the_run, features_of
from vlfix._engine import selection, stack
from vlfix._engine.call import Call
from vlfix._engine.records import Wrap, bookkeeping
from vlfix._seams import places
from vlfix._seams.trainers.specs import find_spec
from vlfix._seams.training import TRAINER


def _refuse_a_run_without_its_fixes(call: Call) -> None:
    if (spec := find_spec(call.instance)) is None:
        return
    # A library that rewrites the trainer, as Unsloth does, may have fixes of its own. Its run only gets the warning.
    lost = [
        pair
        for pair in selection.begin_training(
            spec.name, features_of(call.instance, bool(call.get("resume_from_checkpoint")))
        )
        if pair[1].moved_in == "trl"
    ]
    if lost := [(fault, failure) for fault, failure in lost if can_harm_the_run(fault, call.instance)]:
        reasons, ids = dict.fromkeys(failure.reason for _, failure in lost), sorted({fault.id for fault, _ in lost})
        raise ValueError(
            f"vlfix: in TRL {stack.version_of('trl')}, {'; '.join(reasons)}. Without that, faults that can harm "
            f"this run are not fixed. Upgrade vlfix, or install a TRL up to {stack.TESTED['trl'][1]} without "
            f"changes. To go on regardless, pass skip={ids}, and check the run with vlfix.verify(trainer)."
        )


RECORD = bookkeeping(
    "the check for moved targets",
    Wrap(f"{TRAINER}.train", check=_refuse_a_run_without_its_fixes, place=places.Train.MOVED_TARGETS),
)
