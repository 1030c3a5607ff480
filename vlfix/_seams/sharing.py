"""Where the speed-ups may act: in this thread, inside a trainer's rollout and loss. Other callers keep their bits."""

import contextlib
import dataclasses
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.forward import is_compiling
from vlfix._seams.generate import GENERATE
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, rollout_by
from vlfix._seams.trainers.specs import GRPO, RLOO
from vlfix._seams.upstream import Module, Tensor, Trainer

RELEASES = {"transformers": ">=4.53", "trl": ">=0.20"}
TRAINERS = (GRPO.name, RLOO.name)
REQUIRES = ("rollout-checkpointing", "token-type-shift", "token-type-padding", "pixel-routing", "dropped-inputs")
GROUP = "vlfix_group"
"""In a batch: for each row, the number of the dataset row that it answers."""


@dataclasses.dataclass(frozen=True)
class Scope:
    trainer: Trainer | None = None
    model: Module | None = None
    """While it samples or scores."""
    completion_length: int | None = None
    """While it scores."""
    groups: Tensor | None = None
    is_off: bool = False
    shared: set[str] = dataclasses.field(default_factory=set)
    """The speed-ups that have found something to share."""


def current() -> Scope | None:
    scope = None if is_compiling() else context.sharing
    return scope if scope and scope.trainer is not None and not scope.is_off else None


def within(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return context.having(sharing=dataclasses.replace(context.sharing or Scope(), **changes))


def _roll_out(call: Call) -> object:
    import torch

    trainer = call.instance
    with within(trainer=trainer):
        batch = call.run()
    rows = len(batch["completion_ids"])
    numbers = torch.arange(rows, device=batch["completion_ids"].device) + rows * trainer.accelerator.process_index
    return batch | {GROUP: numbers // trainer.num_generations} if trainer.model.training else batch


def _generate(call: Call) -> object:
    if current() is None or rollout_by(call.instance) is None:
        return call.run()
    with within(model=call.instance):
        return call.run()


def _compute_loss(call: Call) -> object:
    with within(groups=call.get("inputs").get(GROUP)):
        return call.run()


def _score(call: Call) -> object:
    model = call.get("model" if call.accepts("model") else "unwrapped_model")
    with within(trainer=call.instance, model=model, completion_length=call.get("logits_to_keep")):
        return call.run()


FOLLOW = (
    *FOLLOW_ROLLOUTS,
    AtTrainer("rollout", around=_roll_out, place=places.Rollout.SHARING),
    AtTrainer("loss", around=_compute_loss, place=places.Loss.SHARING),
    AtTrainer("scoring", around=_score, place=places.Scoring.SHARING),
    AtTrainer("hidden states", around=_score, place=places.Scoring.SHARING),
    Wrap(GENERATE, around=_generate, place=places.Generate.SHARING),
)
