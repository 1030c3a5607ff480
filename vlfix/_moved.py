"""Stops a run at `train()` if TRL has moved something that a fix needs, and that fix's fault can harm the run."""

from vlfix._engine import selection, stack
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap, bookkeeping
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.parts import has_environments, sees_images, uses_liger
from vlfix._seams.trainers.specs import LIGER, RESUMING, SEVERAL_RANKS, TOOLS, VLLM, find_spec
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Trainer


def _features_in_use(call: Call) -> list[str]:
    trainer = call.instance
    is_used = {
        TOOLS: getattr(trainer, "tools", None) or has_environments(trainer),
        LIGER: uses_liger(trainer),
        VLLM: getattr(trainer, "use_vllm", False),
        RESUMING: call.get("resume_from_checkpoint"),
        SEVERAL_RANKS: getattr(getattr(trainer, "accelerator", None), "num_processes", 1) > 1,
    }
    return [feature for feature, value in is_used.items() if value]


def _can_harm(fault: Fault, trainer: Trainer) -> bool:
    from vlfix._advice.harms import can_harm

    # A fault that has no test of its own is no ground for stopping a text model.
    if fault.kind in ("waste", "speed-up") or not (fault.harms or fault.feature or sees_images(trainer)):
        return False
    return can_harm(fault, Subject.of(trainer), stack.detect())


def _refuse_a_run_without_its_fixes(call: Call) -> None:
    if (spec := find_spec(call.instance)) is None:
        return
    # A library that rewrites the trainer, as Unsloth does, may have fixes of its own. Its run only gets the warning.
    lost = [pair for pair in selection.begin_training(spec.name, _features_in_use(call)) if pair[1].moved_in == "trl"]
    if lost := [(fault, failure) for fault, failure in lost if _can_harm(fault, call.instance)]:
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
