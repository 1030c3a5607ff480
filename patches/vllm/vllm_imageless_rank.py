"""Ranks that have pictures gather them for the log, while a rank with none goes on to gather vLLM's statistics.

Here the pictures wait until the rollout's end, where every rank can take part.
"""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Signature, Wrap
from vlfix._seams import errors
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import BATCHED, AtTrainer, state_of
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.rollout import rollout_through_vllm

_WAITING = "vllm-imageless-rank"


def keep_for_later(call: Call) -> Any:
    rollout, rows = rollout_through_vllm(), call.get("object")
    if not rollout or not rollout.is_sampled or _WAITING not in (notes := state_of(rollout.trainer).notes):
        return DECLINED
    is_per_row = isinstance(rows, list) and all(isinstance(row, list | None) for row in rows)
    if not is_per_row or not any(hasattr(each, "convert") for row in rows for each in row or ()):
        return DECLINED
    notes[_WAITING] = rows
    return []


def gather_at_the_end(call: Call) -> Any:
    trainer, notes = call.instance, state_of(call.instance).notes
    log = getattr(trainer, "_logs", {}).get("images")
    if not rollout_through_vllm() or log is None or trainer.accelerator.num_processes == 1:
        return call.run()
    from accelerate.utils import gather_object

    notes[_WAITING] = [[] for _ in call.get("inputs")]
    try:
        batch = call.run()
    finally:
        own = notes.pop(_WAITING)
    if any(everyones := gather_object(own)):
        log.extend(everyones)
    return batch


FAULT = Fault(
    id="vllm-imageless-rank",
    kind="crash",
    trigger="Sampling with vLLM on several GPUs, with some rows that have no image.",
    effect="A rank whose batch has no image falls out of step with the others, and the job hangs.",
    remedy="All ranks gather the pictures for the log together, at the rollout's end.",
    affects={"trl": ">=0.24", "vllm": ">=0.10"},
    harms=Subject.sees_pictures,
    requires=["vllm-prompts", "imageless-rank", "text-only-rows"],
    trainers=BATCHED,
    errors=[
        Signature(errors.TIMED_OUT, inside=errors.IN_A_TRAINER, near=["vllm_generation.py"]),
        Signature("op.preamble.length <= op.nbytes", inside=errors.IN_A_TRAINER),
    ],
    fixes=[
        *PLAN,
        AtTrainer("rollout", around=gather_at_the_end, order=4),
        Wrap("accelerate.utils.operations:gather_object", replace=keep_for_later, needs=("object",)),
    ],
)
