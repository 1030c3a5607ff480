"""TRL hands the loss a fixed list of the processor's tensors, and cuts them into rows by guessing their layout.

A family with another input loses it, and one that tiles its images gets other rows' tiles. Blank images show
whether this processor's output survives that route always or never. Otherwise each batch's real output decides.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.models import names_used, token_id
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.encodings import PER_TOKEN
from vlfix._seams.trainers.media_route import media_route
from vlfix._seams.trainers.parts import (
    bare_model,
    bound_class_of,
    carries_image_lists,
    is_online_dpo,
    names_in_the_rollout,
)
from vlfix._seams.trainers.pixels import entries_by_row, is_laid_out_by_row
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.trainers.rollout import Rollout, current_rollout
from vlfix._seams.trainers.samples import blank
from vlfix._seams.trainers.state import once_per_trainer
from vlfix._seams.upstream import Trainer
from vlfix.patches.images._later_images import CHECK_LATER_IMAGES
from vlfix.patches.images._sliding_completions import CHECK_SLIDING_COMPLETIONS

Carried = Literal["always", "sometimes", "never", "unknown"]


def _has_no_local_patches(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("pixel_values_local") is None


# Inputs that TRL loses, each with the test of whether it holds only what the model assumes in its absence.
_AT_ITS_DEFAULT: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    "batch_num_images": lambda inputs: all(count == 1 for count in inputs["batch_num_images"]),  # LLaVA-OneVision
    "pixel_mask": lambda inputs: bool(inputs["pixel_mask"].all()),  # Aria
    "num_local_patches": _has_no_local_patches,  # the DeepSeek-OCR line
    "patches_grid": _has_no_local_patches,
}


def _at_their_defaults(inputs: Mapping[str, object]) -> set[str]:
    return {name for name, is_default in _AT_ITS_DEFAULT.items() if inputs.get(name) is not None and is_default(inputs)}


def leave_out_defaults(call: Call) -> None:
    """Drops the inputs that hold only the model's defaults."""
    # TRL's reference pass gives its scoring method all of the processor's inputs, and it does not take these.
    if current_rollout(call.instance) and not call.parameters.takes_any_keyword:
        for name in [name for name in _at_their_defaults(call.kwargs) if not call.accepts(name)]:
            acted(__name__)
            del call.kwargs[name]


@once_per_trainer
def _reports_patch_counts(trainer: Trainer) -> bool:
    options = {"images": [[blank("image")["image"]]], "crop_to_patches": True, "return_tensors": "pt"}
    try:
        return "num_patches" in trainer.processing_class.image_processor(**options)
    except (TypeError, ValueError):  # TRL's own call would fail alike
        return False


def _counts_tiles(trainer: Trainer, output: Mapping[str, Any]) -> bool:
    """Says whether TRL asks the image processor how many tiles each image has. Its tool loop never does."""
    names = set() if getattr(trainer, "tools", None) else names_in_the_rollout(trainer)
    if "spatial_shapes" in output:
        return "image_rows" in names
    is_tiled = "image_grid_thw" not in output and output["pixel_values"].ndim == 4
    return "num_patches" in names and is_tiled and _reports_patch_counts(trainer)


def _is_remade(trainer: Trainer, output: Mapping[str, Any]) -> bool:
    """Says whether TRL, from 1.21, makes the same inputs of a row's images alone, and carries them on rightly."""
    # It takes all of the processor's inputs, and gives type 1 to every token that has it in a text of its own.
    model, ids = bare_model(trainer), output["input_ids"]
    names = output.keys() - {"input_ids", "attention_mask"}
    types = [output[name] for name in names & {"token_type_ids", "mm_token_type_ids"}]
    if len(types) != len(names & encoder_of(trainer).per_token) or "labels" in names or names - inputs_taken(model):
        return False
    halves = [value for value in output.values() if hasattr(value, "is_floating_point") and value.is_floating_point()]
    if any(value.element_size() < 4 and value.dtype != model.dtype for value in halves):
        return False
    markers = trainer.processing_class.tokenizer.added_tokens_decoder.keys()
    marked = [set(ids[each == 1].tolist()) for each in types]
    return all(
        own <= markers and each[0].tolist() == [int(token in own) for token in ids[0].tolist()]
        for each, own in zip(types, marked, strict=True)
    )


def _survives(trainer: Trainer, images: list[int], output: Mapping[str, Any]) -> bool:
    """Says whether the loss would get what the processor made of rows with these numbers of images."""
    if carries_image_lists(trainer):
        return _is_remade(trainer, output)
    model, carried = bare_model(trainer), names_in_the_rollout(trainer) | {"input_ids", "attention_mask", "labels"}
    lost = (output.keys() & inputs_taken(model)) - carried - _at_their_defaults(output)
    if "pixel_values" not in carried or "pixel_values" not in output or lost:
        return False
    if output["pixel_values"].element_size() < 4 and output["pixel_values"].dtype != model.dtype:
        return False
    has_known_layout = entries_by_row({**output, "num_images": images}, len(images)) is not None
    if has_known_layout and not ("spatial_shapes" in output and _counts_tiles(trainer, output)):
        return True
    return all(images) and _counts_tiles(trainer, output)  # the count crashes on a row without images


def _real_output_survives(rollout: Rollout, output: Mapping[str, object]) -> bool:
    """Says whether TRL's route carries this very output."""
    # Newer trainers ask for lists, and turn them into tensors in this way.
    import numpy
    import torch

    try:
        tensors = {
            name: value if name in PER_TOKEN or torch.is_tensor(value) else torch.from_numpy(numpy.array(value))
            for name, value in output.items()
        }
    except (TypeError, ValueError):  # ragged, or in bf16
        return False
    return _survives(rollout.trainer, [len(sample.media("image")) for sample in rollout.samples], tensors)


def _takes_tool_images(trainer: Trainer, output: dict[str, Any]) -> bool:
    """Says whether TRL's tool loop can carry this processor's images."""
    # It passes them to the image processor as one flat list, and finds their tokens by the markers that it knows.
    # It adds token types, whether or not the processor makes any.
    types = output.get("mm_token_type_ids" if "image_grid_thw" in output else "token_type_ids")
    marker = getattr(trainer, "_image_pad_token_id", None)
    if is_laid_out_by_row(output) or types is None or marker is None:
        return False
    # It drops the pixels from the loss, in silence, unless a grid has one token for each merged patch.
    merged = getattr(trainer.processing_class.image_processor, "merge_size", 2) ** 2
    if "image_grid_thw" in output and output["image_grid_thw"].prod() // merged != types.bool().sum():
        return False
    return types.bool().equal(output["input_ids"] == marker) and _needs_no_options(trainer)


@once_per_trainer
def _needs_no_options(trainer: Trainer) -> bool:
    """Says whether the image processor, by itself, makes of an image what the whole processor does."""
    import torch

    whole = encoder_of(trainer).with_a_wide_image
    try:
        bare = trainer.processing_class.image_processor(
            images=[blank("image", 1536, 512)["image"]], return_tensors="pt"
        )
        return bare.keys() == whole.keys() - set(PER_TOKEN) and all(torch.equal(bare[k], whole[k]) for k in bare)
    except Exception:  # TRL's own call would fail alike
        return False


@once_per_trainer
def _has_lists_of_lists(trainer: Trainer) -> bool:
    """TRL takes each such input for tokens, so `pad_to_multiple_of` pads it. On an H100 that is 128 by default."""
    encoder = encoder_of(trainer)
    try:
        output = encoder.run([encoder.showing(blank("image"))], is_padded=False)
    except Exception:  # the call is ours. A processor that fails in it is found out by the other checks
        return False
    lists = [value for name, value in output.items() if name not in encoder.per_token and isinstance(value, list)]
    return any(value and isinstance(value[0], list) for value in lists)


def _takes_ragged_rows(trainer: Trainer) -> bool:
    """Says whether the processor can return unpadded rows of different lengths, which TRL asks for from 0.29.1."""
    encoder = encoder_of(trainer)
    rows = [encoder.showing(blank("image"), words=words) for words in (".", "One more time .")]
    try:
        encoder.run(rows, is_padded=False)
    except Exception:  # the call is ours, and its failure is the answer
        return False
    return True


def _check_room_for_two(trainer: Trainer, one: dict[str, Any], two: dict[str, Any]) -> None:
    """Refuses several images in a row where the processor, like BLIP-2's, writes one image's tokens for any number."""
    marker = token_id(bare_model(trainer).config, "image")
    if marker is None or [len(output.get("pixel_values", ())) for output in (one, two)] != [1, 2]:
        return
    if 0 < (one["input_ids"] == marker).sum() == (two["input_ids"] == marker).sum():
        raise ValueError("vlfix: this processor makes room for one image in a prompt. Give each row exactly one.")


@once_per_trainer
def _how_often_carried(trainer: Trainer, images: int, has_text_rows: bool) -> Carried:
    encoder = encoder_of(trainer)
    try:
        small, wide = encoder.with_one_image, encoder.with_a_wide_image
        several = encoder.with_two_images if images > 1 else None
        # A text-only row is padded with a blank entry, which only a model with one entry for each row leaves out.
        pads_a_row = has_text_rows and "pixel_values" in small and is_laid_out_by_row(small)
        scores_the_padding = pads_a_row and len(encoder.with_two_images["pixel_values"]) > 1
    except Exception:  # the call is ours, and the trainer's own may well go through
        return "unknown"
    if several:
        _check_room_for_two(trainer, small, several)
    if not _survives(trainer, [1], small):
        return "never"
    is_carried = _survives(trainer, [1], wide) and (not several or _survives(trainer, [2], several))
    is_carried = is_carried and not (hasattr(trainer, "_tokenize_prompts") and not _takes_ragged_rows(trainer))
    if carries_image_lists(trainer):
        return "always" if is_carried else "never"
    is_counted = entries_by_row(wide, rows=1) is None or "spatial_shapes" in wide
    if has_text_rows and (is_counted or scores_the_padding or not is_carried):
        return "never"
    return "always" if is_carried else "sometimes"


def _takes_any_tool_image(trainer: Trainer) -> bool:
    carried = _how_often_carried(trainer, 1, has_text_rows=True)
    if carries_image_lists(trainer):
        return carried != "never"
    return carried == "always" and _takes_tool_images(trainer, encoder_of(trainer).with_one_image)


def would_be_dropped(rollout: Rollout) -> bool:
    trainer = rollout.trainer
    if getattr(trainer, "use_vllm", False) and is_online_dpo(trainer):
        return False  # online DPO orders vLLM's rows its own way
    if getattr(trainer, "tools", None):
        rollout.needs_route_for_tools |= not _takes_any_tool_image(trainer)
    if not any(counts := [len(sample.media("image")) for sample in rollout.samples]):
        return False
    pads_the_rollout = "pad_to_multiple_of" in names_used(bound_class_of(trainer), "_generate_single_turn")
    pads_the_rollout = pads_the_rollout and not carries_image_lists(trainer)
    if pads_the_rollout and trainer.pad_to_multiple_of and not trainer.use_vllm and _has_lists_of_lists(trainer):
        return True
    carried = _how_often_carried(trainer, min(max(counts), 2), not all(counts))
    if carried in ("sometimes", "unknown") and not carries_image_lists(trainer):
        rollout.is_carried = functools.partial(_real_output_survives, rollout)
    return carried == "never"


def recognise_the_vision_model(call: Call) -> None:
    """Tells online DPO that its model takes images."""
    # Online DPO looks the model's type up in a list, which misses remote code, and Qwen-VL on transformers 4.57.1.
    trainer, rollout = call.instance, current_rollout(call.instance)
    if rollout and "image" in rollout.kinds and Subject(bare_model(trainer)).sees_images():
        acted(__name__, not trainer.is_vision_model)
        trainer.is_vision_model = True


def refuse_pairs_without_images(call: Call) -> None:
    """Refuses images in online DPO with vLLM, where TRL never encodes them for the loss."""
    rollout = current_rollout(call.instance)
    if (
        rollout
        and "image" in rollout.kinds
        and getattr(call.instance, "use_vllm", False)
        and not call.get("vision_inputs")
    ):
        raise ValueError(
            "vlfix: with vLLM, OnlineDPOTrainer scores the completions without their images. Set use_vllm=False. "
            "To go on regardless, skip dropped-inputs."
        )


def _loses_inputs(subject: Subject) -> bool:
    if not subject.sees_images():
        return False
    return not subject.processor or _how_often_carried(subject.in_a_trainer(), 2, has_text_rows=True) != "always"


FAULT = Fault(
    id="dropped-inputs",
    kind="wrong",
    trigger="Training a family whose processor tiles its images, or makes inputs that TRL does not list.",
    effect="The loss gets only some of the processor's inputs, or other rows' tiles, and is wrong or crashes.",
    remedy="The model's inputs come from its own processor, for exactly the rows that are scored.",
    affects={"trl": ">=0.20"},
    harms=_loses_inputs,
    errors=[
        ErrorPattern(
            "The following `model_kwargs` are not used by the model: [",
            ["grpo_trainer.py:_tool_call_loop"],
            needs_a_traceback=True,
        ),
        ErrorPattern(
            "shape '[0, 4, -1]' is invalid for input of size 128", ["_tool_call_loop"], needs_a_traceback=True
        ),
        ErrorPattern("'list' object has no attribute '", ["_tool_call_loop"], needs_a_traceback=True),
        "`aspect_ratio_ids` must be provided if `pixel_values` is provided",
        ErrorPattern(
            "The size of tensor a (21) must match the size of tensor b (4) at non-singleton dimension 2",
            inside=["modeling_mllama.py"],
            needs_a_traceback=True,
        ),
        ErrorPattern(
            "expected m1 and m2 to have the same dtype", inside=["modeling_llama4.py"], needs_a_traceback=True
        ),
        "KeyError: 'num_patches'",
        "Prompt contained 0 image tokens but received 1 images",
        ErrorPattern("split_with_sizes expects split_sizes to sum exactly to 6", inside=["get_image_features"]),
        ErrorPattern("'list' object has no attribute 'shape'", inside=["_pad_for_batching"], needs_a_traceback=True),
        ErrorPattern("Got unsupported ScalarType BFloat16", inside=["_generate_single_turn"]),
    ],
    fixes=[
        *media_route(would_be_dropped, place=places.Rollout.DROPPED_INPUTS),
        AtTrainer(
            "scoring", prepare=leave_out_defaults, place=places.Scoring.DEFAULT_INPUTS, reads=("_tokenize_prompts",)
        ),
        InOverrides(
            "scoring", prepare=leave_out_defaults, place=places.Scoring.DEFAULT_INPUTS, needs=("pixel_values",)
        ),
        AtTrainer("pair sampling", prepare=recognise_the_vision_model, reads=("is_vision_model",)),
        AtTrainer("pair scoring", check=refuse_pairs_without_images),
        CHECK_LATER_IMAGES,
        CHECK_SLIDING_COMPLETIONS,
    ],
)
