"""Adds the images that tools return to their rows, for the later turns and for the loss."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.issuing import issue, should_issue_tickets
from vlfix._seams.trainers.planning import share_kinds
from vlfix._seams.trainers.rollout import Rollout, current_rollout
from vlfix._seams.trainers.samples import Sample


def _with_images(sample: Sample, images: Sequence[object]) -> Sample:
    turn = {"role": "user", "content": [{"type": "image", "image": image} for image in images]}
    return dataclasses.replace(sample, prompt=[*sample.prompt, turn]) if images else sample


def _has_a_tools_image(rollout: Rollout, turn: Call) -> bool:
    """Compares each row's images with those of the prompt that its ids start with."""
    rows = list(zip(turn.get("prompt_ids"), turn.get("images") or itertools.repeat(None), strict=False))
    rollout.first_turn = rollout.first_turn or [(list(ids), len(images or ())) for ids, images in rows]
    return not all(
        any(ids[: len(prompt)] == prompt and len(images or ()) == count for prompt, count in rollout.first_turn)
        for ids, images in rows
    )


def _after_a_tool(call: Call) -> None:
    """Replaces a later turn's media with tickets."""
    # Once a tool has returned an image, the trainer encodes each row's images itself, as one flat list.
    rollout, fields = current_rollout(call.instance), call.get("multimodal_fields")
    if not rollout or not rollout.samples:
        return
    is_needed = rollout.needs_route_for_tools and _has_a_tools_image(rollout, call)
    acted("dropped-inputs", is_needed and not rollout.takes_media_route)
    rollout.takes_media_route |= is_needed
    if not should_issue_tickets(rollout) or not fields or tickets.are_tickets(fields.get("pixel_values")):
        return
    if not getattr(call.instance, "tools", None):  # this is the processor's own output, which `generate` can take
        return
    if any(sample.kinds - {"image"} for sample in rollout.samples):
        raise ValueError("vlfix: TRL forgets a prompt's video once a tool returns an image. Use one or the other.")
    encoder = encoder_of(call.instance)
    rows = [[{"type": "image", "image": image} for image in row or ()] for row in call.get("images")]
    samples = [dataclasses.replace(encoder.showing(*row), options=rollout.samples[0].options) for row in rows]
    call.set("multimodal_fields", {"pixel_values": issue(rollout, samples)})


def _note_tool_images(call: Call, result: Any) -> object:
    if (rollout := current_rollout(call.instance)) and rollout.samples:
        rollout.samples = [_with_images(*pair) for pair in zip(rollout.samples, result[-1], strict=True)]
        rollout.takes_media_route |= rollout.needs_route_for_tools and any(result[-1])
        share_kinds(rollout)
    return result


FOLLOW_TOOLS = (
    AtTrainer("turn", prepare=_after_a_tool),
    AtTrainer("tools", after=_note_tool_images),
)
