"""The calls that a trainer makes to its processor and its policy during a rollout.

The fixes sit on those objects' classes, and act only on this thread's rollout. The trainer keeps its real objects, and
a reward function that shares them is left alone.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fix, Wrap
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import Module, submodules
from vlfix._seams.trainers.adapters import AtTrainer, sees_images, state_of
from vlfix._seams.trainers.rows import has_image_column

# `around` on the processor, from the outside in.
TRUNCATION, TEXT_ONLY_ROWS, PADDING = range(3)


@dataclass(frozen=True)
class Rollout:
    trainer: Any
    rows: Sequence[Mapping[str, Any]]


class _Current(threading.local):
    rollout: Rollout | None = None


_current = _Current()


def _run_within(rollout: Rollout | None, call: Call) -> Any:
    outer, _current.rollout = _current.rollout, rollout
    try:
        return call.run()
    finally:
        _current.rollout = outer


def _enter(call: Call) -> Any:
    state_of(call.instance).has_image_column = any(map(has_image_column, call.get("inputs")))
    return _run_within(Rollout(call.instance, call.get("inputs")), call)


def _leave(call: Call) -> Any:
    return _run_within(None, call)


FOLLOW_ROLLOUTS = (
    AtTrainer("rollout", around=_enter, order=-100, needs=("inputs",)),
    AtTrainer("rewards", around=_leave, order=-100),
)


def rollout_by(model: Module) -> Rollout | None:
    """The rollout that this model samples for. It needs `FOLLOW_ROLLOUTS`."""
    rollout = _current.rollout
    return rollout if rollout and any(model is part for part in submodules(rollout.trainer.model)) else None


def at_sampling(edit: Callable[[Rollout, Call], None], order: int) -> list[Fix]:
    """`edit` prepares the policy's `generate()`, when that is given a generation config."""

    def prepare(call: Call) -> None:
        if call.get("generation_config") is not None and (rollout := rollout_by(call.instance)):
            edit(rollout, call)

    paged = EachClass("generate_batch", prepare=prepare, order=order)
    return [*FOLLOW_ROLLOUTS, Wrap(GENERATE, prepare=prepare, order=order, needs=("generation_config",)), paged]


def at_processor(method: str, edit: Callable[[Rollout, Call], Any], order: int) -> list[Fix]:
    """`edit` runs round that method of the trainer's own processor, if that takes images."""

    def around(call: Call) -> Any:
        rollout = _current.rollout
        if not rollout or call.instance is not rollout.trainer.processing_class or not sees_images(rollout.trainer):
            return call.run()
        is_super_call = next(cls for cls in type(call.instance).__mro__ if method in vars(cls)) is not call.seam.owner
        return call.run() if is_super_call else edit(rollout, call)

    base = "transformers.processing_utils:ProcessorMixin"
    return [*FOLLOW_ROLLOUTS, EachClass(method, target=base, around=around, order=order)]
