"""A video in a prompt reaches the rollout, and TRL then encodes only the images for the loss.

The loss scores the completion against placeholders with nothing behind them. Before TRL 0.25, and in online DPO, the
rollout loses the video too. Sound goes the same way.
"""

from vlfix._engine.records import ErrorPattern, Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import errors, places
from vlfix._seams.trainers.media_route import media_route
from vlfix._seams.trainers.parts import is_online_dpo
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.specs import spec_of
from vlfix._seams.trainers.state import state_of


def has_more_than_images(rollout: Rollout) -> bool:
    trainer = rollout.trainer
    # With vLLM, vllm-prompts stops the run from TRL 0.29.1. A `rollout_func` may send the videos itself.
    is_left_out = getattr(trainer, "use_vllm", False) and is_loaded_within("trl", "<0.29.1")
    is_left_out = is_online_dpo(trainer) or (is_left_out and not getattr(trainer, "rollout_func", None))
    if is_left_out and (lost := rollout.kinds - {"image"}):  # all ranks know these kinds, and stop alike
        raise ValueError(
            f"vlfix: a prompt holds {min(lost)}, which this {spec_of(trainer).name} would never show to the model. "
            "Use a GRPOTrainer with use_vllm=False. To go on regardless, skip dropped-video."
        )
    # On several ranks, one that has images needs tickets to add a blank video beside them.
    kinds = state_of(trainer).kinds if trainer.accelerator.num_processes > 1 else rollout.kinds
    return bool(kinds - {"image"}) and not getattr(trainer, "use_vllm", False)


FAULT = Fault(
    id="dropped-video",
    kind="wrong",
    trigger="Putting a video in a prompt.",
    setting="video",
    effect="The loss never sees a prompt's video, and before TRL 0.25 neither does the rollout.",
    remedy="The model's inputs come from its own processor, videos included.",
    affects={"trl": ">=0.20"},
    harms=lambda subject: subject.takes("video", "audio") or hasattr(subject.processor, "video_processor"),
    errors=[
        ErrorPattern(
            "The size of tensor a (2) must match the size of tensor b (0) at non-singleton dimension 1",
            inside=errors.IN_SCORING,
            sizes=lambda _, other, __: other == 0,
        )
    ],
    fixes=media_route(has_more_than_images, place=places.AtRollout.DROPPED_VIDEO),
)
