"""Models that need to be told which tokens are images go wrong when nobody tells them.

Without `mm_token_type_ids` an M-RoPE model falls back to flat positions, and without `token_type_ids` Gemma3 masks
its images causally. Older trainers pass neither. Both follow from the ids.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault, Wrap

from ._models import Tensor, is_decoding, takes, token_id
from ._mrope import has_grids, kinds_of


def _are_ids(value: Tensor) -> bool:
    return value is not None and value.ndim == 2 and not value.is_floating_point()


def add_kinds(call: Call) -> None:
    ids = call.get("input_ids")
    if call.get("mm_token_type_ids") is None and ids is not None and ids.shape[1] > 1 and has_grids(call):
        call.set("mm_token_type_ids", kinds_of(call.instance.config, ids))


def add_kinds_to_rollout(call: Call) -> None:
    options: dict[str, Any] = call.get("model_kwargs")
    has_media = options.get("image_grid_thw") is not None or options.get("video_grid_thw") is not None
    ids = next(filter(_are_ids, (call.get("inputs_tensor"), options.get("input_ids"))), None)
    if options.get("mm_token_type_ids") is None and has_media and ids is not None and ids.shape[1]:
        call.set("model_kwargs", options | {"mm_token_type_ids": kinds_of(call.instance.config, ids)})


def _image_types(call: Call, ids: Tensor) -> Tensor:
    return (ids == token_id(call.instance.config, "image")).long()


def _attends_within_images(call: Call) -> bool:
    return hasattr(call.instance.config, "mm_tokens_per_image")


def add_image_types(call: Call) -> None:
    ids = call.get("input_ids")
    if call.get("token_type_ids") is not None or ids is None or not _attends_within_images(call):
        return
    if call.get("pixel_values") is not None and not is_decoding(call, ids.shape[1]):
        call.set("token_type_ids", _image_types(call, ids))


def add_image_types_in_training(call: Call) -> None:
    """These releases refuse a training forward without them, even one with no image."""
    ids = call.get("input_ids")
    if (
        call.get("token_type_ids") is None
        and ids is not None
        and call.instance.training
        and _attends_within_images(call)
    ):
        call.set("token_type_ids", _image_types(call, ids))


def add_image_types_to_rollout(call: Call) -> None:
    """generate() may build the mask, or encode the images, before any forward."""
    ids = next(filter(_are_ids, (call.get("inputs"), call.get("input_ids"))), None)
    if call.get("token_type_ids") is not None or ids is None or not _attends_within_images(call):
        return
    if call.get("pixel_values") is not None and _takes_image_types(type(call.instance)):
        call.set("token_type_ids", _image_types(call, ids))


def _takes_image_types(cls: type) -> bool:
    return takes(cls, "forward", "pixel_values", "token_type_ids")


def _takes_kinds(cls: type) -> bool:
    return takes(cls, "forward", "mm_token_type_ids", "image_grid_thw")


FAULT = Fault(
    id="missing-token-types",
    effect="Without token types, M-RoPE models use flat positions and Gemma3 masks its images wrongly.",
    remedy="Missing token types are derived from the ids.",
    affects={"transformers": ">=4.50"},
    errors=[
        "Multimodal data was passed (via `image_grid_thw` or `video_grid_thw`) but `mm_token_type_ids` is missing",
        "`token_type_ids` is required as a model input when training",
    ],
    upstream=["https://github.com/huggingface/trl/issues/5279"],
    fixes=[
        EachClass("forward", where=_takes_kinds, before=add_kinds),
        EachClass("_prepare_position_ids_for_generation", where=_takes_kinds, before=add_kinds_to_rollout),
        EachClass("forward", where=_takes_image_types, before=add_image_types),
        EachClass(
            "forward",
            where=_takes_image_types,
            before=add_image_types_in_training,
            only_on={"transformers": ">=5.0,<5.6"},
        ),
        Wrap("transformers.generation.utils:GenerationMixin.generate", before=add_image_types_to_rollout),
    ],
    probe="positions:without_token_types",
)
