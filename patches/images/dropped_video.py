"""A video in a prompt reaches the rollout, and TRL then encodes only the pictures for the loss.

The loss scores the completion against placeholders with nothing behind them. Sound goes the same way.
"""

from vlfix._engine.records import Fault, Signature
from vlfix._seams import errors
from vlfix._seams.trainers.adapters import BATCHED, state_of
from vlfix._seams.trainers.own_route import own_route
from vlfix._seams.trainers.rollout import Rollout


def has_more_than_pictures(rollout: Rollout) -> bool:
    """vLLM is never sent them, so there the loss and the rollout already agree."""
    trainer = rollout.trainer
    # On several ranks, one that has images needs tickets to add a blank video beside them.
    kinds = state_of(trainer).kinds if trainer.accelerator.num_processes > 1 else rollout.kinds
    return bool(kinds - {"image"}) and not getattr(trainer, "use_vllm", False)


FAULT = Fault(
    id="dropped-video",
    kind="wrong",
    trigger="Putting a video in a prompt.",
    effect="The rollout sees a prompt's video, and the loss does not.",
    remedy="The model's inputs come from its own processor, videos included.",
    affects={"trl": ">=0.25"},
    harms=lambda subject: subject.takes("video", "audio") or hasattr(subject.processor, "video_processor"),
    trainers=BATCHED,
    errors=[
        Signature(
            "The size of tensor a (2) must match the size of tensor b (0) at non-singleton dimension 1",
            inside=errors.IN_SCORING,
            sizes=lambda _, other, __: other == 0,
        )
    ],
    fixes=own_route(has_more_than_pictures, order=1),
)
