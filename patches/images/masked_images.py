"""TRL masks a truncated completion in the attention mask too, and still passes the images that its tools returned.

A model that counts images along the unmasked tokens, as Qwen-VL does for its positions, then gives each later row the
grid of another image. From TRL 1.21, masked columns are also cut off, with their placeholders. Such a completion now
stays in the attention mask up to its last image, and `tool_mask` keeps it out of the loss.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import errors, places
from vlfix._seams.models import token_id
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, current_rollout
from vlfix._seams.trainers.specs import GRPO, TOOLS, WITH_IMAGE_LISTS
from vlfix._seams.upstream import Tensor, Trainer


def _needs_its_placeholders(subject: Subject) -> bool:
    return subject.takes("image_grid_thw") or (subject.sees_images() and is_loaded_within("trl", WITH_IMAGE_LISTS))


def _wrongly_masked(trainer: Trainer, ids: Tensor, mask: Tensor) -> Tensor | None:
    """Takes completions. Returns their masked tokens up to the one that closes the last image, if there are any."""
    import torch

    marker = token_id(bare_model(trainer).config, "image")
    if not getattr(trainer, "tools", None) or marker is None or not _needs_its_placeholders(Subject.of(trainer)):
        return None
    if not (is_hidden := (ids == marker) & (mask == 0)).any():
        return None
    acted(__name__)
    columns = torch.arange(ids.shape[1], device=ids.device)
    last = (is_hidden * columns).amax(1, keepdim=True)
    return (columns <= last + 1) & is_hidden.any(1, keepdim=True) & (mask == 0)


def unmask_for_the_other_passes(call: Call) -> None:
    """The old and the reference log-probs are worked out before there is a batch."""
    mask, kept = call.get("attention_mask"), call.get("logits_to_keep")
    if current_rollout(call.instance) is None or mask is None:
        return
    if (masked := _wrongly_masked(call.instance, call.get("input_ids")[:, -kept:], mask[:, -kept:])) is not None:
        call.set("attention_mask", mask := mask.clone())
        mask[:, -kept:].masked_fill_(masked, 1)


def unmask_for_the_loss(call: Call, batch: Any) -> object:
    if batch.get("tool_mask") is not None:
        masked = _wrongly_masked(call.instance, batch["completion_ids"], batch["completion_mask"])
        if masked is not None:
            batch["tool_mask"] = batch["tool_mask"].masked_fill(masked, 0)
            batch["completion_mask"] = batch["completion_mask"].masked_fill(masked, 1)
    return batch


FAULT = Fault(
    id="masked-images",
    kind="wrong",
    trigger="Setting mask_truncated_completions, with a tool that returns images.",
    effect="The rows after a masked completion are given the positions of another image, or the step crashes.",
    remedy="The model still reads that completion's images, and the loss leaves it out.",
    affects={"trl": ">=1.1"},
    harms=_needs_its_placeholders,
    stock_runs=(),
    requires=["dropped-inputs"],
    trainers=[GRPO.name],
    feature=TOOLS,
    errors=[
        ErrorPattern(errors.IMAGE_TOKENS, inside=errors.IN_SCORING, needs_a_traceback=True),
        ErrorPattern(errors.VALUE_SHAPE, inside=errors.IN_POSITIONS, needs_a_traceback=True),
    ],
    fixes=[
        *FOLLOW_ROLLOUTS,
        AtTrainer("scoring", prepare=unmask_for_the_other_passes, place=places.Scoring.MASKED_IMAGES),
        AtTrainer("rollout", after=unmask_for_the_loss, place=places.AtRollout.MASKED_IMAGES),
    ],
)
