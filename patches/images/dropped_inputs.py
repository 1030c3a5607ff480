"""TRL hands the loss a fixed list of the processor's tensors, and cuts them into rows by guessing their layout.

A family with another input loses it, and one that tiles its pictures gets other rows' tiles. Before the first rollout
with pictures, blank ones show whether this processor's output survives that route.
"""

from typing import Any

from vlfix._engine.messages import announce
from vlfix._engine.records import Fault, Signature
from vlfix._seams.models import token_id
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import adapter_of, bare_model, names_in_the_rollout, state_of
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.own_route import own_route
from vlfix._seams.trainers.pixels import entries_by_row, is_laid_out_by_row
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.samples import blank
from vlfix._seams.trainers.tickets import inputs_taken


def _survives(trainer: Any, output: dict[str, Any], pictures: int) -> bool:
    model, carried = bare_model(trainer), names_in_the_rollout(trainer) | {"input_ids", "attention_mask", "labels"}
    if "pixel_values" not in carried or (output.keys() & inputs_taken(model)) - carried:
        return False
    if entries_by_row(output | {"num_images": [pictures]}, rows=1) is None:
        return False
    return output["pixel_values"].element_size() >= 4 or output["pixel_values"].dtype == model.dtype


def _takes_tool_pictures(trainer: Any, output: dict[str, Any]) -> bool:
    """TRL passes them to the image processor as one flat list, and finds their tokens by the markers that it knows."""
    has_types = any(name.endswith("token_type_ids") for name in output)
    knows_the_marker = getattr(trainer, "_image_pad_token_id", None) == token_id(bare_model(trainer).config, "image")
    return not is_laid_out_by_row(output) and (knows_the_marker or not has_types)


def _takes_ragged_rows(trainer: Any) -> bool:
    """This trainer asks for unpadded lists, and some processors work only on a rectangle."""
    encoder = encoder_of(trainer)
    rows = [encoder.showing(blank("image"), words=words) for words in (".", "One more time .")]
    try:
        encoder.run(rows, is_padded=False)
    except (ValueError, TypeError):  # the call is ours, and its failure is the answer
        return False
    return True


def _check_room_for_two(trainer: Any, one: dict[str, Any], two: dict[str, Any]) -> None:
    """As in BLIP-2, whose processor writes one picture's tokens for any number. The next row would get the rest."""
    marker = token_id(bare_model(trainer).config, "image")
    if marker is None or [len(output.get("pixel_values", ())) for output in (one, two)] != [1, 2]:
        return
    if 0 < (one["input_ids"] == marker).sum() == (two["input_ids"] == marker).sum():
        raise ValueError("vlfix: this processor makes room for one picture in a prompt. Give each row exactly one.")


def _is_carried(trainer: Any, pictures: int) -> bool:
    encoder = encoder_of(trainer)
    try:
        outputs = [encoder.with_one_picture, encoder.with_a_wide_picture]
        several = encoder.with_two_pictures if pictures > 1 else None
    except Exception as error:  # the call is ours, and the trainer's own may well go through
        announce(f"cannot tell whether TRL carries this processor's output, since a blank picture gave {error!r}")
        return True
    if several:
        _check_room_for_two(trainer, outputs[0], several)
    if not all(_survives(trainer, output, 1) for output in outputs) or (several and not _survives(trainer, several, 2)):
        return False
    if hasattr(trainer, "_tokenize_prompts") and not _takes_ragged_rows(trainer):
        return False
    return not getattr(trainer, "tools", None) or _takes_tool_pictures(trainer, outputs[0])


def would_be_dropped(rollout: Rollout) -> bool:
    trainer, state = rollout.trainer, state_of(rollout.trainer)
    if "image" not in state.kinds and not getattr(trainer, "tools", None):
        return False
    if getattr(trainer, "use_vllm", False) and not adapter_of(trainer).method("rollout"):
        return False  # online DPO orders vLLM's rows its own way
    pictures = 1 if all(len(sample.media("image")) == 1 for sample in rollout.samples) else 2
    if (key := f"dropped-inputs {pictures}") not in state.notes:
        state.notes[key] = not _is_carried(trainer, pictures)
    return bool(state.notes[key])


def _loses_inputs(subject: Subject) -> bool:
    return subject.sees_pictures() and not (subject.processor and _is_carried(subject.in_a_trainer(), pictures=2))


FAULT = Fault(
    id="dropped-inputs",
    kind="wrong",
    trigger="Training a family whose processor tiles its pictures, or makes inputs that TRL does not list.",
    effect="The loss gets only some of the processor's inputs, or other rows' tiles, and is wrong or crashes.",
    remedy="The model's inputs come from its own processor, for exactly the rows that are scored.",
    affects={"trl": ">=0.20"},
    harms=_loses_inputs,
    errors=[
        "`aspect_ratio_ids` must be provided if `pixel_values` is provided",
        "KeyError: 'num_patches'",
        "Prompt contained 0 image tokens but received 1 images",
        Signature("split_with_sizes expects split_sizes to sum exactly to 6", inside=["get_image_features"]),
        Signature("'list' object has no attribute 'shape'", inside=["_pad_for_batching"], needs_a_traceback=True),
        Signature("Got unsupported ScalarType BFloat16", inside=["_generate_single_turn"]),
    ],
    fixes=own_route(would_be_dropped, order=0),
)
