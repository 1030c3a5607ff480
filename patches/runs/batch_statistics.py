"""In training mode, batch normalisation in a vision tower works from the pictures that share its batch.

The rollout and the loss have different batches, so they see different features of one picture.
"""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import Fault
from vlfix._seams.generate import STATISTICS
from vlfix._seams.models import submodules
from vlfix._seams.trainers.adapters import AtTrainer, state_of
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.rollout import at_sampling


def _use_running_statistics(trainer: Any) -> None:
    """The trainer turns training mode back on before each step, and the backward pass may replay these layers."""
    state = state_of(trainer)
    if not state.kinds:
        return
    if "batch-statistics" not in state.notes:
        layers = [layer for layer in submodules(trainer.model) if vars(layer).get("track_running_stats")]
        state.notes["batch-statistics"] = layers
        if layers:
            announce(
                f"{len(layers)} normalisation layers keep their saved statistics; skip batch-statistics to update them"
            )
    for layer in state.notes["batch-statistics"]:
        layer.training = False


def before_scoring(call: Call) -> None:
    _use_running_statistics(call.instance)


FAULT = Fault(
    id="batch-statistics",
    kind="wrong",
    trigger="Training a model whose tower has batch normalisation, such as FastVLM.",
    effect="A picture's features depend on the other pictures in its batch, so the rollout and the loss disagree.",
    remedy="Those layers use their saved statistics. Their weights still train.",
    affects={"trl": ">=0.20"},
    harms=lambda subject: any(vars(layer).get("track_running_stats") for layer in submodules(subject.model)),
    fixes=[
        *PLAN,
        *at_sampling(lambda rollout, _: _use_running_statistics(rollout.trainer), STATISTICS),
        AtTrainer("scoring", prepare=before_scoring, order=2),
        AtTrainer("hidden states", prepare=before_scoring, order=2),
    ],
)
