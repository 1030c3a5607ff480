"""Adds the images that tools return to their rows, for the later turns and for the loss."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._seams import places
from vlfix._seams.models import names_used
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.encodings import PER_TOKEN
from vlfix._seams.trainers.issuing import issue, should_issue_tickets
from vlfix._seams.trainers.parts import bound_class_of, sees_images
from vlfix._seams.trainers.planning import share_kinds
from vlfix._seams.trainers.rollout import Rollout, current_rollout, outside_the_rollout
from vlfix._seams.trainers.rows import in_parts
from vlfix._seams.trainers.samples import Sample, blank, is_an_image
from vlfix._seams.trainers.specs import WITH_TENSORS
from vlfix._seams.trainers.state import once_per_trainer
from vlfix._seams.upstream import Trainer


def _with_images(sample: Sample, images: Sequence[object]) -> Sample:
    turn = {"role": "user", "content": [{"type": "image", "image": image} for image in images]}
    return dataclasses.replace(sample, prompt=[*sample.prompt, turn], has_a_tools_image=True) if images else sample


def _has_a_tools_image(rollout: Rollout, turn: Call) -> bool:
    """Compares each row's images with those of the prompt that its ids start with."""
    rows = list(zip(turn.get("prompt_ids"), turn.get("images") or itertools.repeat(None), strict=False))
    rollout.first_turn = rollout.first_turn or [(list(ids), len(images or ())) for ids, images in rows]
    return not all(
        any(ids[: len(prompt)] == prompt and len(images or ()) == count for prompt, count in rollout.first_turn)
        for ids, images in rows
    )


def _continued(turn: Call) -> list[Sample]:
    """Returns the samples whose tickets the tool loop has taken out for this turn."""
    import torch

    return [stub.sample for stub in tickets.stubs_of(torch.stack(turn.get("multimodal_fields")["pixel_values"]))]


def _is_cut_rightly(rollout: Rollout, fields: Mapping[str, Any]) -> bool:
    """Says whether the tool loop can take some rows out of these inputs. It indexes each of them by row."""
    counts = [len(sample.media("image")) for sample in rollout.samples]
    if any(sample.has_other_media for sample in rollout.samples):
        return False
    media = [value for name, value in fields.items() if name not in PER_TOKEN]
    splits = "split_pixel_values_by_grid" in names_used(bound_class_of(rollout.trainer), "_tool_call_loop")
    if splits and any(isinstance(value, list) for value in media):
        return False
    if "image_grid_thw" in fields:
        return splits and len(media) == 2
    has_an_entry_for_each = all(hasattr(value, "__len__") and len(value) == len(counts) for value in fields.values())
    # TRL takes a list in a list for tokens, and pads it.
    has_lists = any(isinstance(value[0], list) for value in media if len(value))
    is_by_row = getattr(fields.get("pixel_values", [None])[0], "ndim", 0) >= 4 and "image_sizes" not in fields
    return has_an_entry_for_each and not has_lists and (is_by_row or set(counts) == {1})


def _before_the_tools(call: Call) -> None:
    """Gives the tool loop tickets, where it would hand a later turn another row's pixels, or a part of its own."""
    rollout, fields = current_rollout(call.instance), call.get("multimodal_fields")
    if not rollout or not any(sample.kinds for sample in rollout.samples) or getattr(call.instance, "use_vllm", False):
        return
    if not fields or tickets.are_tickets(fields.get("pixel_values")):
        return
    if any(turns[0].get("tool_calls") for turns in call.get("completions")) and not _is_cut_rightly(rollout, fields):
        acted("dropped-inputs")
        rollout.takes_media_route = True
        call.set("multimodal_fields", {"pixel_values": issue(rollout, rollout.samples)})


def _check_the_template(call: Call) -> None:
    trainer, results = call.instance, call.args[1] if len(call.args) > 1 else call.kwargs["tool_messages"]
    if not Sample(results).media("image") or not current_rollout(trainer) or not sees_images(trainer):
        return
    asked = [{"type": "function", "function": {"name": results[0].get("name"), "arguments": {}}}]
    opening = [{"role": "user", "content": "."}, {"role": "assistant", "content": "", "tool_calls": asked}]
    bare = [turn | {"content": [p for p in turn["content"] if not is_an_image(p)]} for turn in in_parts(results)]
    options = {"chat_template": trainer.chat_template, "tokenize": False, **trainer.chat_template_kwargs}
    render = functools.partial(trainer.processing_class.apply_chat_template, **options)
    with outside_the_rollout():
        try:
            is_left_out = render(in_parts(opening + results)) == render(in_parts(opening + bare))
        except Exception:  # the second call is ours
            return
    if is_left_out:
        raise ValueError(
            "vlfix: a tool returned an image, and the chat template leaves images out of tool messages, so the model "
            "has no place for it. Give the processor a template that writes them, or let the tool return text."
        )


@once_per_trainer
def _writes_each_image_alike(trainer: Trainer) -> bool:
    """Says whether a third image adds the tokens that a second does. Some processors number them."""
    encoder = encoder_of(trainer)
    try:
        outputs = [encoder.run([encoder.showing(*[blank("image")] * count)]) for count in (1, 2, 3)]
    except Exception:  # the call is ours
        return True
    one, two, three = (Counter(output["input_ids"][0].tolist()) for output in outputs)
    return three - two == two - one


def _check_the_numbering(turn: Call) -> None:
    """TRL encodes a tool's result by itself, so its image is always written as a row's first."""
    if any(len(images or ()) > 1 for images in turn.get("images")) and not _writes_each_image_alike(turn.instance):
        raise ValueError(
            "vlfix: this processor encodes an image in another way when the row has more, so a tool cannot add one "
            "to a row that has an image. Let the tools return text, or train another family."
        )


def note_the_turn(rollout: Rollout, turn: Call) -> bool:
    """Says whether a tool has returned an image, and takes the media route if that calls for it."""
    if has_a_tools_image := _has_a_tools_image(rollout, turn):
        _check_the_numbering(turn)
    is_needed = rollout.needs_route_for_tools and has_a_tools_image
    acted("dropped-inputs", is_needed and not rollout.takes_media_route)
    rollout.takes_media_route |= is_needed
    return has_a_tools_image


def showing_the_turns_images(rollout: Rollout, turn: Call, has_a_tools_image: bool) -> list[Sample]:
    if any(sample.has_other_media for sample in rollout.samples):
        raise ValueError("vlfix: TRL forgets a prompt's video once a tool returns an image. Use one or the other.")
    rows = [[{"type": "image", "image": image} for image in row or ()] for row in turn.get("images")]
    fields: dict[str, Any] = {"options": rollout.samples[0].options, "has_a_tools_image": has_a_tools_image}
    return [dataclasses.replace(encoder_of(turn.instance).showing(*row), **fields) for row in rows]


def _after_a_tool(call: Call) -> None:
    """Replaces a later turn's media with tickets."""
    # Once a tool has returned an image, the trainer encodes each row's images itself, as one flat list.
    rollout, fields = current_rollout(call.instance), call.get("multimodal_fields")
    if not rollout or not rollout.samples or rollout.is_waiting:
        return
    has_a_tools_image = note_the_turn(rollout, call)
    if not should_issue_tickets(rollout) or not (fields or has_a_tools_image):
        return
    if tickets.are_tickets((fields or {}).get("pixel_values")):
        return
    if not getattr(call.instance, "tools", None):  # this is the processor's own output, which `generate` can take
        return
    is_kept = not has_a_tools_image and any(sample.has_other_media for sample in rollout.samples)
    samples = _continued(call) if is_kept else showing_the_turns_images(rollout, call, has_a_tools_image)
    call.set("multimodal_fields", {"pixel_values": issue(rollout, samples)})


def _note_tool_images(call: Call, result: Any) -> object:
    if (rollout := current_rollout(call.instance)) and rollout.samples:
        rollout.samples = [_with_images(*pair) for pair in zip(rollout.samples, result[-1], strict=True)]
        rollout.takes_media_route |= rollout.needs_route_for_tools and any(result[-1])
        share_kinds(rollout)
    return result


def without_the_tools_images(rollout: Rollout, sampled: Any) -> object:
    """Blanks the last result of `_generate`, for which TRL would call the bare image processor and guess at tiles."""
    # The images that it logs, in the result before that, keep them.
    if not any(sample.has_a_tools_image for sample in rollout.samples):
        return sampled
    return *sampled[:-1], [[] for _ in sampled[-1]]


FOLLOW_TOOLS = (
    AtTrainer("turn", prepare=_after_a_tool),
    AtTrainer("tools", prepare=_before_the_tools, place=places.Tools.TICKETS, only_on={"trl": WITH_TENSORS}),
    AtTrainer("tools", after=_note_tool_images, place=places.Tools.TICKETS, reads=("split_pixel_values_by_grid",)),
    AtTrainer("tool suffix", check=_check_the_template, only_on={"trl": ">=1.1"}),
)
