"""Answers the trainer's calls to its processor with ids and tickets, in a rollout that takes the media route."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.encodings import is_rectangular, token_fields
from vlfix._seams.trainers.rollout import Rollout, at_processor
from vlfix._seams.trainers.rows import in_parts
from vlfix._seams.trainers.samples import Sample

LOSS_SIDE = {"images", "text", "padding", "return_tensors"}
_PER_CALL = ("conversation", "conversations", "text", "images", "self", "return_tensors")


def stub_of(rollout: Rollout, sample: Sample) -> tickets.Stub:
    if sample not in rollout.stubs:
        rollout.stubs[sample] = tickets.Stub(encoder_of(rollout.trainer), sample.snapshot())
    return rollout.stubs[sample]


def issue(rollout: Rollout, samples: Sequence[Sample]) -> Any:
    return rollout.trainer._prepare_input(tickets.tickets_for([stub_of(rollout, sample) for sample in samples]))


def _encode_once(rollout: Rollout, samples: Sequence[Sample], whole: Any = None) -> list[list[int]]:
    """Encodes the rows that `generate` is about to get, and keeps that encoding for it. Returns their ids."""
    stubs = [stub_of(rollout, sample) for sample in samples]
    encoded = stubs[0].encoder.encode([stub.sample for stub in stubs], with_text_rows=True, whole=whole)
    stubs[0].encoding = [stub.number for stub in stubs], encoded
    return [encoded.tokens[stub.sample]["input_ids"].tolist() for stub in stubs]


def _is_the_trainers_call(rollout: Rollout) -> bool:
    """Says whether TRL is calling the processor. What a `rollout_func` asks of it is the user's own business."""
    return rollout.is_sampled or getattr(rollout.trainer, "rollout_func", None) is None


def should_issue_tickets(rollout: Rollout) -> bool:
    return rollout.takes_media_route and _is_the_trainers_call(rollout)


def _adopt(rollout: Rollout, samples: Sequence[Sample]) -> None:
    """Takes the prompts that TRL encodes for the rollout's samples."""
    # They come all at once or, with environments, one by one. What is encoded after that is a tool's.
    if len(samples) == len(rollout.samples) and not getattr(rollout.trainer, "tools", None):
        rollout.encoded_rows = 0
    if (end := rollout.encoded_rows + len(samples)) <= len(rollout.samples):
        rollout.samples[rollout.encoded_rows : end], rollout.encoded_rows = samples, end


def _options(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.by_name().items() if name not in _PER_CALL}


def _stock_output(rollout: Rollout, call: Call, rows: int) -> Any:
    """Makes the trainer's own call, and takes the media route unless TRL's will carry the output. None if it fails."""
    is_carried, rollout.is_carried = rollout.is_carried, None  # the chat template calls the processor in its turn
    # Rows that are encoded one by one are joined afterwards, so they must all take one route.
    try:
        output = call.run() if rows == len(rollout.samples) else None
    except Exception:  # stock ends here. If the rows themselves are at fault, the media route raises the same error
        output = None
    rollout.is_carried = is_carried
    rollout.takes_media_route = output is None or not (is_carried and is_carried(output))
    acted("dropped-inputs", rollout.takes_media_route)
    return output


def _is_in_doubt(rollout: Rollout) -> bool:
    return bool(rollout.is_carried) and not rollout.takes_media_route and _is_the_trainers_call(rollout)


def _ids_and_tickets(rollout: Rollout, call: Call, samples: Sequence[Sample]) -> Any:
    from transformers import BatchFeature

    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in _encode_once(rollout, samples)]
    pad_id = call.instance.tokenizer.pad_token_id if call.get("padding") else None
    fields = token_fields(rows, pad_id, call.get("return_tensors") == "pt")
    return BatchFeature(fields | {"pixel_values": issue(rollout, samples)})


def _leaves_videos_out(rollout: Rollout, call: Call) -> bool:
    """Says whether this call would encode the rollout's prompts without their videos."""
    # Before 0.25, TRL encodes the prompts for `generate` from their text and the column's images alone.
    if not should_issue_tickets(rollout) or rollout.is_sampled or not is_loaded_within("trl", "<0.25"):
        return False
    is_for_generate = "padding_side" in call.kwargs and len(call.kwargs.get("text") or ()) == len(rollout.samples)
    return is_for_generate and any(sample.has_other_media for sample in rollout.samples)


def _continuing_the_last_turn(sample: Sample) -> Sample:
    """Sets the options that continue a prompt which ends with the assistant's words, as TRL does before 0.25."""
    if sample.prompt[-1]["role"] != "assistant":
        return sample
    return replace(sample, options={**sample.options, "add_generation_prompt": False, "continue_final_message": True})


def _ids_from_the_template(rollout: Rollout, call: Call) -> object:
    is_batch = call.get("tokenize") and call.get("return_dict") and isinstance(call.args[1][0], list)
    if not is_batch or rollout.is_sampled or not (should_issue_tickets(rollout) or _is_in_doubt(rollout)):
        return call.run()
    samples = [Sample(in_parts(turns), options=_options(call)) for turns in call.args[1]]
    _adopt(rollout, samples)
    output = _stock_output(rollout, call, len(samples)) if _is_in_doubt(rollout) else None
    # TRL hands `generate` all inputs, uncut. Where only the loss needs tickets, a second encoding is spared.
    if not rollout.takes_media_route or (
        output and is_rectangular(output) and not getattr(rollout.trainer, "tools", None)
    ):
        return output
    return _ids_and_tickets(rollout, call, samples)


def _ids_from_the_processor(rollout: Rollout, call: Call) -> object:
    if _leaves_videos_out(rollout, call):
        rollout.samples = list(map(_continuing_the_last_turn, rollout.samples))
        return _ids_and_tickets(rollout, call, rollout.samples)
    images, texts = call.kwargs.get("images"), call.kwargs.get("text")
    if not isinstance(images, list) or len(images) != len(rollout.samples):
        return call.run()
    output = _stock_output(rollout, call, len(images)) if _is_in_doubt(rollout) else None
    if not should_issue_tickets(rollout):
        return call.run() if output is None else output
    from transformers import BatchFeature

    if not any(texts or ()):  # online DPO wants only the media
        return BatchFeature({"pixel_values": issue(rollout, rollout.samples)})
    if call.kwargs.keys() == LOSS_SIDE and rollout.is_sampled:
        # These need not be the rollout's images: a subclass may sample from noisy ones, and train on clean ones.
        rollout.has_tickets_for_the_loss = True
        samples = [
            sample.with_images(row_images or ()) for sample, row_images in zip(rollout.samples, images, strict=True)
        ]
        return BatchFeature({"pixel_values": issue(rollout, samples)})
    if call.kwargs.keys() == LOSS_SIDE and is_loaded_within("trl", "<0.25"):
        # TRL 0.24 asks before it samples, and drops the ids. The scoring calls will get their tickets.
        return BatchFeature({"input_ids": None})
    if rollout.is_sampled:
        return call.run() if output is None else output
    shown = [[image for image in row_images or () if image is not None] for row_images in images]
    samples = [Sample(text, row_images, _options(call)) for text, row_images in zip(texts or (), shown, strict=True)]
    _adopt(rollout, samples)
    call.set("images", shown)
    output = call.run() if output is None else output
    if call.get("return_tensors") == "pt":
        _encode_once(rollout, samples, whole=output)
    ids = {name: output[name] for name in ("input_ids", "attention_mask")}
    return BatchFeature(ids | {"pixel_values": issue(rollout, samples)})


ISSUE_TICKETS = (
    *at_processor("apply_chat_template", _ids_from_the_template, places.AtProcessor.TICKETS),
    *at_processor("__call__", _ids_from_the_processor, places.AtProcessor.TICKETS),
)
