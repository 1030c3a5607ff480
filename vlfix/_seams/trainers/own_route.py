"""Takes a batch's media past the trainer, where its own route would drop or misplace them.

TRL encodes a batch twice, keeps a fixed list of the tensors, and slices them by guessing their layout. Here it gets
only ids and `tickets`. A fault says when that is needed; all other batches keep TRL's route, and its bits.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Fix
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.models import token_id
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.adapters import AtTrainer, InOverrides, bare_model, names_in_the_rollout, state_of
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.encodings import is_rectangular, token_fields
from vlfix._seams.trainers.pixels import MEDIA_KEYS
from vlfix._seams.trainers.planning import PLAN, share_kinds
from vlfix._seams.trainers.redeeming import REDEEM
from vlfix._seams.trainers.rollout import OWN_ROUTE, Rollout, at_processor, current_rollout
from vlfix._seams.trainers.rows import in_parts
from vlfix._seams.trainers.samples import KINDS, Sample

_LOSS_SIDE = {"images", "text", "padding", "return_tensors"}
_PER_CALL = ("conversation", "conversations", "text", "images", "self", "return_tensors")


def _stub(rollout: Rollout, sample: Sample) -> tickets.Stub:
    if sample not in rollout.stubs:
        rollout.stubs[sample] = tickets.Stub(encoder_of(rollout.trainer), sample.snapshot())
    return rollout.stubs[sample]


def _issue(rollout: Rollout, samples: Sequence[Sample]) -> Any:
    return rollout.trainer._prepare_input(tickets.tickets_for([_stub(rollout, sample) for sample in samples]))


def _encode_once(rollout: Rollout, samples: Sequence[Sample], whole: Any = None) -> list[list[int]]:
    """Encodes the rows that `generate` is about to get, and keeps that encoding for it. Returns their ids."""
    stubs = [_stub(rollout, sample) for sample in samples]
    encoded = stubs[0].encoder.encode([stub.sample for stub in stubs], with_text_rows=True, whole=whole)
    stubs[0].encoding = [stub.number for stub in stubs], encoded
    return [encoded.tokens[stub.sample]["input_ids"].tolist() for stub in stubs]


def _is_the_trainers_call(rollout: Rollout) -> bool:
    """What a `rollout_func` asks of the processor is the user's own business."""
    return rollout.is_sampled or getattr(rollout.trainer, "rollout_func", None) is None


def _is_ours(rollout: Rollout) -> bool:
    return rollout.has_own_route and _is_the_trainers_call(rollout)


def _adopt(rollout: Rollout, samples: Sequence[Sample]) -> None:
    """They come all at once, or, with environments, one by one. What is encoded after that is a tool's."""
    if len(samples) == len(rollout.samples) and not getattr(rollout.trainer, "tools", None):
        rollout.encoded_rows = 0
    if (end := rollout.encoded_rows + len(samples)) <= len(rollout.samples):
        rollout.samples[rollout.encoded_rows : end], rollout.encoded_rows = samples, end


def _options(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.by_name().items() if name not in _PER_CALL}


def _stock_output(rollout: Rollout, call: Call, rows: int) -> Any:
    """Makes the trainer's own call, and takes vlfix's route unless TRL's will carry the output. None if it fails."""
    is_carried, rollout.is_carried = rollout.is_carried, None  # the chat template calls the processor in its turn
    # Rows that are encoded one by one are joined afterwards, so they must all take one route.
    try:
        output = call.run() if rows == len(rollout.samples) else None
    except Exception:  # stock ends here. If the rows themselves are at fault, vlfix's route raises the same error
        output = None
    rollout.is_carried = is_carried
    rollout.has_own_route = output is None or not (is_carried and is_carried(output))
    return output


def _is_in_doubt(rollout: Rollout) -> bool:
    return bool(rollout.is_carried) and not rollout.has_own_route and _is_the_trainers_call(rollout)


def _ids_from_the_template(rollout: Rollout, call: Call) -> Any:
    is_batch = call.get("tokenize") and call.get("return_dict") and isinstance(call.args[1][0], list)
    if not is_batch or rollout.is_sampled or not (_is_ours(rollout) or _is_in_doubt(rollout)):
        return call.run()
    from transformers import BatchFeature

    samples = [Sample(in_parts(turns), options=_options(call)) for turns in call.args[1]]
    _adopt(rollout, samples)
    output = _stock_output(rollout, call, len(samples)) if _is_in_doubt(rollout) else None
    # TRL hands `generate` all inputs, uncut. Where only the loss needs tickets, a second encoding is spared.
    if not rollout.has_own_route or (output and is_rectangular(output) and not getattr(rollout.trainer, "tools", None)):
        return output
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in _encode_once(rollout, samples)]
    pad_id = call.instance.tokenizer.pad_token_id if call.get("padding") else None
    fields = token_fields(rows, pad_id, call.get("return_tensors") == "pt")
    return BatchFeature(fields | {"pixel_values": _issue(rollout, samples)})


def _ids_from_the_processor(rollout: Rollout, call: Call) -> Any:
    images, texts = call.kwargs.get("images"), call.kwargs.get("text")
    if not isinstance(images, list) or len(images) != len(rollout.samples):
        return call.run()
    output = _stock_output(rollout, call, len(images)) if _is_in_doubt(rollout) else None
    if not _is_ours(rollout):
        return call.run() if output is None else output
    from transformers import BatchFeature

    # This call wants only the media. TRL 0.24 makes it before it samples, and later releases afterwards.
    is_before_0_25 = is_loaded_within("trl", "<0.25")
    if (call.kwargs.keys() == _LOSS_SIDE and (rollout.is_sampled or is_before_0_25)) or not any(texts or ()):
        return BatchFeature({"pixel_values": _issue(rollout, rollout.samples)})
    if rollout.is_sampled:
        return call.run() if output is None else output
    shown = [[image for image in own or () if image is not None] for own in images]
    samples = [Sample(text, own, _options(call)) for text, own in zip(texts or (), shown, strict=True)]
    _adopt(rollout, samples)
    call.set("images", shown)
    output = call.run() if output is None else output
    if call.get("return_tensors") == "pt":
        _encode_once(rollout, samples, whole=output)
    ids = {name: output[name] for name in ("input_ids", "attention_mask")}
    return BatchFeature(ids | {"pixel_values": _issue(rollout, samples)})


def _with_pictures(sample: Sample, images: Sequence[Any]) -> Sample:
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
    """Once a tool has returned a picture, the trainer encodes each row's pictures itself, as one flat list."""
    rollout, fields = current_rollout(call.instance), call.get("multimodal_fields")
    if not rollout or not rollout.samples:
        return
    rollout.has_own_route |= rollout.needs_route_for_tools and _has_a_tools_image(rollout, call)
    if not _is_ours(rollout) or not fields or tickets.are_tickets(fields.get("pixel_values")):
        return
    if not getattr(call.instance, "tools", None):  # this is the processor's own output, which `generate` can take
        return
    if any(sample.kinds - {"image"} for sample in rollout.samples):
        raise ValueError("vlfix: TRL forgets a prompt's video once a tool returns a picture. Use one or the other.")
    encoder = encoder_of(call.instance)
    rows = [[{"type": "image", "image": image} for image in own or ()] for own in call.get("images")]
    call.set("multimodal_fields", {"pixel_values": _issue(rollout, [encoder.showing(*own) for own in rows])})


def _note_tool_pictures(call: Call, result: Any) -> Any:
    if (rollout := current_rollout(call.instance)) and rollout.samples:
        rollout.samples = [_with_pictures(*pair) for pair in zip(rollout.samples, result[-1], strict=True)]
        rollout.has_own_route |= rollout.needs_route_for_tools and any(result[-1])
        share_kinds(rollout)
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
    """Replaces the media arguments of a scoring call with these tickets."""
    for name in [name for name in MEDIA_KEYS if call.get(name) is not None]:
        call.set(name, None)
    call.set("pixel_values", own)
    if call.accepts("num_images") or "num_images" in call.kwargs:
        call.set("num_images", [1] * len(own))


def _needs_tickets(rollout: Rollout, inputs: Mapping[str, Any]) -> bool:
    """TRL counts tiles with the image processor's defaults, which the processor may have overridden."""
    tiles, pixels = inputs.get("num_tiles"), inputs.get("pixel_values")
    rollout.has_own_route |= bool(rollout.samples and tiles and pixels is not None and sum(tiles) != len(pixels))
    return rollout.has_own_route


def _is_a_pass_over_the_rollout(rollout: Rollout, call: Call) -> bool:
    """TRL's passes name `num_images`, even as None. A subclass's pass without any media is meant to have none."""
    names_media = "num_images" in call.kwargs or call.get("pixel_values") is not None
    takes_media = call.accepts("pixel_values") or call.parameters.takes_any_keyword
    return names_media and takes_media and len(call.get("input_ids")) == len(rollout.samples)


def _prepare_scoring(call: Call) -> None:
    rollout, pixels = current_rollout(call.instance), call.get("pixel_values")
    if tickets.are_tickets(pixels):
        with_tickets(call, pixels)
    elif rollout and _is_a_pass_over_the_rollout(rollout, call) and _needs_tickets(rollout, call.by_name()):
        with_tickets(call, _issue(rollout, _as_sampled(rollout, call.get("input_ids"))))


def _check_arrival(call: Call) -> Any:
    if not tickets.are_tickets(pixels := call.get("pixel_values")):
        return call.run()
    stubs = [stub for stub in tickets.stubs_of(pixels) if stub.sample.kinds]
    before, result = [stub.times_redeemed for stub in stubs], call.run()
    if stubs and before == [stub.times_redeemed for stub in stubs]:
        raise ValueError(
            "vlfix: the loss calls a part of this model that takes no pictures, or a `forward` that another library "
            "has replaced. Call vlfix.apply() again after that library, or train with another TRL release."
        )
    return result


def _copy_before_the_rewards(call: Call) -> Any:
    """Stock has encoded the images by now, so what a reward does to them must not reach the loss."""
    result = call.run()
    if (rollout := current_rollout(call.instance)) and rollout.has_own_route:
        for sample in rollout.samples:
            _stub(rollout, sample)
    return result


def _hand_over(call: Call) -> Any:
    batch, trainer = call.run(), call.instance
    if (rollout := current_rollout(trainer)) and _needs_tickets(rollout, batch):
        batch = {name: value for name, value in batch.items() if name not in MEDIA_KEYS}
        batch["pixel_values"] = _issue(rollout, _as_sampled(rollout, batch["prompt_ids"]))
        if "num_images" in names_in_the_rollout(trainer):  # copies of TRL's scoring method cut the tickets by it
            batch["num_images"] = [1] * len(rollout.samples)
        for stub in rollout.stubs.values():  # the loss gets the rows in other chunks
            stub.encoding = None
        # For a batch that is rebuilt outside torch. An evaluation may come before the last step that trains on it.
        state_of(trainer).notes[f"stubs while training is {trainer.model.training}"] = list(rollout.stubs.values())
    return batch


def _free_after_the_last_loss(call: Call, loss: Any) -> Any:
    """An encoding is several times the size of its images, and a batch may be kept for long."""
    trainer, inputs = call.instance, call.get("inputs")
    if isinstance(inputs, Mapping) and tickets.are_tickets(pixels := inputs.get("pixel_values")):
        for stub in filter(None, tickets.intact_stubs(pixels)):
            stub.times_in_a_loss += 1
            if not trainer.model.training or stub.times_in_a_loss >= getattr(trainer, "num_iterations", 1):
                stub.encoding = None
    return loss


_FIXES = (
    *PLAN,
    *REDEEM,
    *at_processor("apply_chat_template", _ids_from_the_template, OWN_ROUTE),
    *at_processor("__call__", _ids_from_the_processor, OWN_ROUTE),
    AtTrainer("planning", around=_copy_before_the_rewards, order=-70),
    AtTrainer("turn", prepare=_after_a_tool, needs=("multimodal_fields", "images")),
    AtTrainer("tools", after=_note_tool_pictures),
    AtTrainer("scoring", prepare=_prepare_scoring, around=_check_arrival, order=-10, needs=("pixel_values",)),
    InOverrides("scoring", prepare=_prepare_scoring, order=-10, needs=("input_ids",)),
    AtTrainer("hidden states", around=_check_arrival, order=-10, needs=("pixel_values",)),
    AtTrainer("rollout", around=_hand_over, order=-95),
    AtTrainer("loss", after=_free_after_the_last_loss, needs=("inputs",)),
)


def own_route(is_needed: Callable[[Rollout], bool], order: int) -> list[Fix]:
    """`is_needed` is asked before each rollout whose processor takes pictures.

    Where the answer depends on the images, it may say no, and set `Rollout.is_carried` or `needs_route_for_tools`.
    """

    def decide(call: Call) -> Any:
        if (rollout := current_rollout(call.instance)) and rollout.samples and not rollout.has_own_route:
            rollout.has_own_route = is_needed(rollout)
        return call.run()

    return [*_FIXES, AtTrainer("planning", around=decide, order=order - 80)]
