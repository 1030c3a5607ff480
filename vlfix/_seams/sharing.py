"""Where the speed-ups may act: in this thread, inside a trainer's rollout and loss. Other callers keep their bits."""

import contextlib
import dataclasses
from typing import Any, Literal

from vlfix._engine.call import Call
from vlfix._engine.records import Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.forward import is_compiling
from vlfix._seams.generate import GENERATE
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, rollout_by
from vlfix._seams.trainers.specs import GRPO, RLOO
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Module, Trainer

RELEASES = {"transformers": ">=4.53", "trl": ">=0.20"}
TRAINERS = (GRPO.name, RLOO.name)
REQUIRES = ("rollout-checkpointing", "token-type-shift", "token-type-padding", "pixel-routing", "dropped-inputs")


@dataclasses.dataclass(frozen=True)
class Scope:
    trainer: Trainer | None = None
    model: Module | None = None
    """While it samples or scores."""
    completion_length: int | None = None
    """While it scores."""
    has_distinct_prompts: bool = False
    """Each row of the model's call is known to have a prompt of its own."""
    skips_zero_advantages: bool = False
    is_off: bool = False
    is_a_replay: bool = False
    """`verify` is running a call again. That must neither use nor leave anything of the other micro-batches."""
    shared: set[str] = dataclasses.field(default_factory=set)
    """The speed-ups that have found something to share."""

    def count(self, kind: Literal["tokens", "images"], due: int = 0, spared: int = 0) -> None:
        """Adds to what the plain run would have computed, and to the part of that which was left out."""
        if self.trainer is not None and not self.is_a_replay:
            state = state_of(self.trainer)
            state.work_due[kind] += due
            state.work_spared[kind] += spared


def current() -> Scope | None:
    scope = None if is_compiling() else context.sharing
    return scope if scope and scope.trainer is not None and not scope.is_off else None


def within(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return context.having(sharing=dataclasses.replace(context.sharing or Scope(), **changes))


def scored_model(call: Call) -> Module:
    return call.get("model" if call.accepts("model") else "unwrapped_model")


def _roll_out(call: Call) -> object:
    with within(trainer=call.instance):
        return call.run()


def _generate(call: Call) -> object:
    if current() is None or rollout_by(call.instance) is None:
        return call.run()
    with within(model=call.instance):
        return call.run()


def _score(call: Call) -> object:
    with within(trainer=call.instance, model=scored_model(call), completion_length=call.get("logits_to_keep")):
        return call.run()


FOLLOW = (
    *FOLLOW_ROLLOUTS,
    AtTrainer("rollout", around=_roll_out, place=places.AtRollout.SHARING),
    AtTrainer("scoring", around=_score, place=places.Scoring.SHARING),
    AtTrainer("hidden states", around=_score, place=places.Scoring.SHARING),
    Wrap(GENERATE, around=_generate, place=places.Generate.SHARING),
)
