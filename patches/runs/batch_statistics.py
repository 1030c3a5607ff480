"""In training mode, batch normalisation in a vision tower works from the images that share its batch.

The rollout and the loss have different batches, so they see different features of one image.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.models import submodules
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.rollout import Rollout, at_sampling
from vlfix._seams.trainers.specs import SFT, find_spec
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.upstream import Module, Trainer


@once_per_trainer
def _normalising_layers(trainer: Trainer) -> list[Module]:
    if layers := [layer for layer in submodules(trainer.model) if vars(layer).get("track_running_stats")]:
        announce(
            f"{len(layers)} normalisation layers keep their saved statistics; skip batch-statistics to update them"
        )
    return layers


def _use_running_statistics(trainer: Trainer, has_pixels: bool = False) -> None:
    # Each time, and for good: the trainer turns training mode back on, and the backward pass may replay these layers.
    layers = _normalising_layers(trainer) if has_pixels or state_of(trainer).kinds else []
    acted(__name__, any(layer.training for layer in layers))
    for layer in layers:
        layer.training = False


def freeze_before_sampling(rollout: Rollout, call: Call) -> None:
    _use_running_statistics(rollout.trainer, call.get("pixel_values") is not None)  # a tool's may be the run's first


def freeze_before_scoring(call: Call) -> None:
    _use_running_statistics(call.instance)


def freeze_before_an_offline_pass(call: Call) -> None:
    """DPO and KTO compare the policy with a reference. SFT makes one pass, and may be there to learn the statistics."""
    if find_spec(call.instance) is not SFT and any("pixel" in name for name in call.get("inputs")):
        _use_running_statistics(call.instance, has_pixels=True)


FAULT = Fault(
    id="batch-statistics",
    kind="wrong",
    trigger="Training a model whose tower has batch normalisation, such as FastVLM.",
    effect="Batch norm makes an image's features depend on the other images in its batch, so no two passes agree.",
    remedy="Those layers use their saved statistics. Their weights still train.",
    affects={"trl": ">=0.20"},
    harms=lambda subject: any(vars(layer).get("track_running_stats") for layer in submodules(subject.model)),
    fixes=[
        *PLAN,
        *at_sampling(freeze_before_sampling, places.Generate.STATISTICS),
        AtTrainer("scoring", prepare=freeze_before_scoring, place=places.Scoring.STATISTICS),
        AtTrainer("hidden states", prepare=freeze_before_scoring, place=places.Scoring.STATISTICS),
        AtTrainer(
            "offline loss", prepare=freeze_before_an_offline_pass, needs=("inputs",), place=places.Loss.STATISTICS
        ),
    ],
)
