"""What TRL's own route from the processor to the loss carries, for each form of its batch.

Blank images show whether a processor's output survives that route always or never.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal

from vlfix._seams.models import names_used, token_id
from vlfix._seams.trainers.batch_forms import IMAGE_LISTS, TENSORS, form_of
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.encodings import PER_TOKEN
from vlfix._seams.trainers.parts import bare_model, bound_class_of, names_in_the_rollout
from vlfix._seams.trainers.pixels import entries_by_row, is_laid_out_by_row
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.trainers.samples import blank
from vlfix._seams.trainers.state import once_per_trainer
from vlfix._seams.upstream import Trainer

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


def at_their_defaults(inputs: Mapping[str, object]) -> set[str]:
    return {name for name, is_default in _AT_ITS_DEFAULT.items() if inputs.get(name) is not None and is_default(inputs)}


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


class _Route(ABC):
    can_be_left_late: bool
    """A batch's real output can still be judged, and replaced with tickets, once the processor has made it."""

    @abstractmethod
    def carries(self, trainer: Trainer, images: list[int], output: Mapping[str, Any]) -> bool:
        """Says whether the loss would get what the processor made of rows with these numbers of images."""

    @abstractmethod
    def how_often(self, trainer: Trainer, is_carried: bool, has_text_rows: bool, scores_the_padding: bool) -> Carried:
        """Concludes from the blank images, of which one small one is known to survive."""

    @abstractmethod
    def takes_any_tool_image(self, trainer: Trainer, carried: Carried) -> bool: ...

    @abstractmethod
    def pads_more_than_tokens(self, trainer: Trainer) -> bool: ...


class _WithTensors(_Route):
    can_be_left_late = True

    def carries(self, trainer: Trainer, images: list[int], output: Mapping[str, Any]) -> bool:
        model, carried = bare_model(trainer), names_in_the_rollout(trainer) | {"input_ids", "attention_mask", "labels"}
        lost = (output.keys() & inputs_taken(model)) - carried - at_their_defaults(output)
        if "pixel_values" not in carried or "pixel_values" not in output or lost:
            return False
        if output["pixel_values"].element_size() < 4 and output["pixel_values"].dtype != model.dtype:
            return False
        has_known_layout = entries_by_row({**output, "num_images": images}, len(images)) is not None
        if has_known_layout and not ("spatial_shapes" in output and _counts_tiles(trainer, output)):
            return True
        return all(images) and _counts_tiles(trainer, output)  # the count crashes on a row without images

    def how_often(self, trainer: Trainer, is_carried: bool, has_text_rows: bool, scores_the_padding: bool) -> Carried:
        wide = encoder_of(trainer).with_a_wide_image
        is_counted = entries_by_row(wide, rows=1) is None or "spatial_shapes" in wide
        if has_text_rows and (is_counted or scores_the_padding or not is_carried):
            return "never"
        return "always" if is_carried else "sometimes"

    def takes_any_tool_image(self, trainer: Trainer, carried: Carried) -> bool:
        return carried == "always" and _takes_tool_images(trainer, encoder_of(trainer).with_one_image)

    def pads_more_than_tokens(self, trainer: Trainer) -> bool:
        if "pad_to_multiple_of" not in names_used(bound_class_of(trainer), "_generate_single_turn"):
            return False
        return bool(trainer.pad_to_multiple_of) and not trainer.use_vllm and _has_lists_of_lists(trainer)


class _WithImageLists(_Route):
    can_be_left_late = False

    def carries(self, trainer: Trainer, images: list[int], output: Mapping[str, Any]) -> bool:
        # TRL remakes the inputs from a row's images alone. It takes all of them, and gives
        # type 1 to every token that has it in a text of its own.
        model, ids = bare_model(trainer), output["input_ids"]
        names = output.keys() - {"input_ids", "attention_mask"}
        types = [output[name] for name in names & {"token_type_ids", "mm_token_type_ids"}]
        if len(types) != len(names & encoder_of(trainer).per_token) or "labels" in names or names - inputs_taken(model):
            return False
        halves = [
            value for value in output.values() if hasattr(value, "is_floating_point") and value.is_floating_point()
        ]
        if any(value.element_size() < 4 and value.dtype != model.dtype for value in halves):
            return False
        markers = trainer.processing_class.tokenizer.added_tokens_decoder.keys()
        marked = [set(ids[each == 1].tolist()) for each in types]
        return all(
            marked_ids <= markers and each[0].tolist() == [int(token in marked_ids) for token in ids[0].tolist()]
            for each, marked_ids in zip(types, marked, strict=True)
        )

    def how_often(self, trainer: Trainer, is_carried: bool, has_text_rows: bool, scores_the_padding: bool) -> Carried:
        return "always" if is_carried else "never"

    def takes_any_tool_image(self, trainer: Trainer, carried: Carried) -> bool:
        return carried != "never"

    def pads_more_than_tokens(self, trainer: Trainer) -> bool:
        return False


_ROUTES = {TENSORS: _WithTensors(), IMAGE_LISTS: _WithImageLists()}


def trls_route(trainer: Trainer) -> _Route:
    return _ROUTES[form_of(trainer)]


@once_per_trainer
def how_often_carried(trainer: Trainer, images: int, has_text_rows: bool) -> Carried:
    encoder, carries = encoder_of(trainer), trls_route(trainer).carries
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
    if not carries(trainer, [1], small):
        return "never"
    is_carried = carries(trainer, [1], wide) and (not several or carries(trainer, [2], several))
    is_carried = is_carried and not (hasattr(trainer, "_tokenize_prompts") and not _takes_ragged_rows(trainer))
    return trls_route(trainer).how_often(trainer, is_carried, has_text_rows, scores_the_padding)
