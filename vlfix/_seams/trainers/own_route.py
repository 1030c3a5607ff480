"""Takes a batch's media past the trainer, where its own route would drop or misplace them.

TRL encodes a batch twice, keeps a fixed list of the tensors, and slices them by guessing their layout. Here it gets
only ids and `tickets`. A fault says when that is needed; all other batches keep TRL's route, and its bits.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Fix
from vlfix._seams.models import token_id
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.adapters import AtTrainer, bare_model, state_of
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.encodings import token_fields
from vlfix._seams.trainers.pixels import MEDIA_KEYS
from vlfix._seams.trainers.planning import PLAN, share_kinds
from vlfix._seams.trainers.rollout import OWN_ROUTE, Rollout, at_processor, current_rollout
from vlfix._seams.trainers.rows import in_parts
from vlfix._seams.trainers.samples import KINDS, Sample

_LOSS_SIDE = {"images", "text", "padding", "return_tensors"}
_PER_CALL = ("conversation", "conversations", "text", "images", "self", "return_tensors")


def _issue(rollout: Rollout, samples: Sequence[Sample]) -> Any:
    stubs = [tickets.Stub(encoder_of(rollout.trainer), sample) for sample in samples]
    rollout.stubs += stubs
    return rollout.trainer._prepare_input(tickets.tickets_for(stubs))


def _is_ours(rollout: Rollout) -> bool:
    """What a `rollout_func` asks of the processor is the user's own business."""
    return rollout.has_own_route and (rollout.is_sampled or getattr(rollout.trainer, "rollout_func", None) is None)


def _adopt(rollout: Rollout, samples: Sequence[Sample]) -> None:
    """They come all at once, or, with environments, one by one."""
    start = 0 if len(samples) == len(rollout.samples) else rollout.encoded_rows
    rollout.samples[start : start + len(samples)] = samples
    rollout.encoded_rows = start + len(samples)


def _options(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.by_name().items() if name not in _PER_CALL}


def _ids_from_the_template(rollout: Rollout, call: Call) -> Any:
    is_batch = call.get("tokenize") and call.get("return_dict") and isinstance(call.args[1][0], list)
    if not _is_ours(rollout) or not is_batch or rollout.is_sampled:
        return call.run()
    from transformers import BatchFeature

    encoder = encoder_of(rollout.trainer)
    samples = [Sample(in_parts(turns), options=_options(call)) for turns in call.args[1]]
    encoded = encoder.encode(samples, with_text_rows=True)
    encoder.kept = samples, encoded
    _adopt(rollout, samples)
    ids = [encoded.tokens[sample]["input_ids"].tolist() for sample in samples]
    rows = [{"input_ids": own, "attention_mask": [1] * len(own)} for own in ids]
    pad_id = call.instance.tokenizer.pad_token_id if call.get("padding") else None
    fields = token_fields(rows, pad_id, call.get("return_tensors") == "pt")
    return BatchFeature(fields | {"pixel_values": _issue(rollout, samples)})


def _ids_from_the_processor(rollout: Rollout, call: Call) -> Any:
    images, texts = call.kwargs.get("images"), call.kwargs.get("text")
    if not _is_ours(rollout) or not isinstance(images, list) or len(images) != len(rollout.samples):
        return call.run()
    from transformers import BatchFeature

    if (rollout.is_sampled and call.kwargs.keys() == _LOSS_SIDE) or not any(texts or ()):  # it wants only the media
        return BatchFeature({"pixel_values": _issue(rollout, rollout.samples)})
    if rollout.is_sampled:
        return call.run()
    shown = [[image for image in own or () if image is not None] for own in images]
    _adopt(rollout, [Sample(text, own, _options(call)) for text, own in zip(texts or (), shown, strict=True)])
    call.set("images", shown)
    output = call.run()
    ids = {name: output[name] for name in ("input_ids", "attention_mask")}
    return BatchFeature(ids | {"pixel_values": _issue(rollout, rollout.samples)})


def _with_pictures(sample: Sample, images: Sequence[Any]) -> Sample:
    turn = {"role": "user", "content": [{"type": "image", "image": image} for image in images]}
    return dataclasses.replace(sample, prompt=[*sample.prompt, turn]) if images else sample


def _after_a_tool(call: Call) -> None:
    """Once a tool has returned a picture, the trainer encodes each row's pictures itself, as one flat list."""
    rollout, fields = current_rollout(call.instance), call.get("multimodal_fields")
    if not rollout or not _is_ours(rollout) or not fields or tickets.are_tickets(fields.get("pixel_values")):
        return
    if any(sample.kinds - {"image"} for sample in rollout.samples):
        raise ValueError("vlfix: TRL forgets a prompt's video once a tool returns a picture. Use one or the other.")
    encoder = encoder_of(call.instance)
    rows = [[{"type": "image", "image": image} for image in own or ()] for own in call.get("images")]
    call.set("multimodal_fields", {"pixel_values": _issue(rollout, [encoder.showing(*own) for own in rows])})


def _note_tool_pictures(call: Call, result: Any) -> Any:
    if (rollout := current_rollout(call.instance)) and rollout.samples:
        rollout.samples = [_with_pictures(*pair) for pair in zip(rollout.samples, result[-1], strict=True)]
        share_kinds(call.instance, {"image"} if any(result[-1]) else set())
    return result


def _as_sampled(rollout: Rollout, ids: Any) -> list[Sample]:
    """A `rollout_func` may leave a prompt's media out."""
    config = bare_model(rollout.trainer).config
    markers = {token_id(config, kind) for kind in KINDS} - {None}
    if getattr(rollout.trainer, "rollout_func", None) is None or not markers:
        return rollout.samples
    return [
        Sample() if markers.isdisjoint(row) else own for own, row in zip(rollout.samples, ids.tolist(), strict=True)
    ]


def with_tickets(call: Call, own: Any) -> None:
    """Makes them the only media of a scoring call."""
    for name in [name for name in MEDIA_KEYS if call.get(name) is not None]:
        call.set(name, None)
    call.set("pixel_values", own)
    if call.accepts("num_images"):
        call.set("num_images", [1] * len(own))


def _prepare_scoring(call: Call) -> None:
    rollout, pixels = current_rollout(call.instance), call.get("pixel_values")
    if rollout and rollout.has_own_route and len(call.get("input_ids")) == len(rollout.samples):
        with_tickets(call, _issue(rollout, _as_sampled(rollout, call.get("input_ids"))))
    elif tickets.are_tickets(pixels):
        with_tickets(call, pixels)


def _check_arrival(call: Call) -> Any:
    before, result = tickets.count.redeemed, call.run()
    if tickets.are_tickets(call.get("pixel_values")) and tickets.count.redeemed == before:
        raise ValueError(
            "vlfix: the loss calls a part of this model that takes no pictures, or a `forward` that another library "
            "has replaced. Call vlfix.apply() again after that library, or train with another TRL release."
        )
    return result


def _hand_over(call: Call) -> Any:
    batch, trainer = call.run(), call.instance
    if (rollout := current_rollout(trainer)) and rollout.has_own_route:
        batch = {name: value for name, value in batch.items() if name not in MEDIA_KEYS}
        batch["pixel_values"] = _issue(rollout, _as_sampled(rollout, batch["prompt_ids"]))
        # An evaluation may come between a rollout and the last step that trains on it.
        state_of(trainer).notes[f"stubs while training is {trainer.model.training}"] = rollout.stubs
    return batch


_FIXES = (
    *PLAN,
    *tickets.REDEEM,
    *at_processor("apply_chat_template", _ids_from_the_template, OWN_ROUTE),
    *at_processor("__call__", _ids_from_the_processor, OWN_ROUTE),
    AtTrainer("turn", prepare=_after_a_tool, needs=("multimodal_fields", "images")),
    AtTrainer("tools", after=_note_tool_pictures),
    AtTrainer("scoring", prepare=_prepare_scoring, around=_check_arrival, order=-10, needs=("pixel_values",)),
    AtTrainer("hidden states", around=_check_arrival, order=-10, needs=("pixel_values",)),
    AtTrainer("rollout", around=_hand_over, order=-95),
)


def own_route(is_needed: Callable[[Rollout], bool], order: int) -> list[Fix]:
    """`is_needed` is asked before each rollout whose processor takes pictures."""

    def decide(call: Call) -> Any:
        if (rollout := current_rollout(call.instance)) and rollout.samples and not rollout.has_own_route:
            rollout.has_own_route = is_needed(rollout)
        return call.run()

    return [*_FIXES, AtTrainer("planning", around=decide, order=order - 80)]
