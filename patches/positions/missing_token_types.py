"""Models that need to be told which tokens are images go wrong when nobody tells them.

Without `mm_token_type_ids` an M-RoPE model falls back to flat positions, and without `token_type_ids` Gemma3 masks
its images causally. Older trainers pass neither. Both follow from the ids.
"""

from typing import Any, cast

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import is_built_in, is_decoding, names_used, takes, token_id
from vlfix._seams.rope_index import has_grids, kinds_of
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Tensor


def _are_ids(value: Tensor | None) -> bool:
    return value is not None and value.ndim == 2 and not value.is_floating_point()


def add_kinds(call: Call) -> None:
    ids = call.get("input_ids")
    if call.get("mm_token_type_ids") is None and ids is not None and ids.shape[1] > 1 and has_grids(call):
        acted(__name__)
        call.set("mm_token_type_ids", kinds_of(call.instance.config, ids))


def add_kinds_to_rollout(call: Call) -> None:
    options: dict[str, Any] = call.get("model_kwargs")
    has_media = options.get("image_grid_thw") is not None or options.get("video_grid_thw") is not None
    ids = next(filter(_are_ids, (call.get("inputs_tensor"), options.get("input_ids"))), None)
    if options.get("mm_token_type_ids") is None and has_media and ids is not None and ids.shape[1]:
        acted(__name__)
        call.set("model_kwargs", options | {"mm_token_type_ids": kinds_of(call.instance.config, ids)})


def _image_types(call: Call, ids: Tensor) -> Tensor:
    return cast(Tensor, ids == token_id(call.instance.config, "image")).long()


def _attends_within_images(call: Call) -> bool:
    config = getattr(call.instance, "config", None)
    return hasattr(config, "mm_tokens_per_image") and token_id(config, "image") is not None


def add_image_types(call: Call) -> None:
    ids = call.get("input_ids")
    if call.get("token_type_ids") is not None or ids is None or not _attends_within_images(call):
        return
    if call.get("pixel_values") is not None and not is_decoding(call, ids.shape[1]):
        acted(__name__)
        call.set("token_type_ids", _image_types(call, ids))


def add_image_types_in_training(call: Call) -> None:
    """Adds token types to any training forward, since 5.0 to 5.5 refuse one without them, even with no image."""
    ids = call.get("input_ids")
    if (
        call.get("token_type_ids") is None
        and ids is not None
        and call.instance.training
        and _attends_within_images(call)
    ):
        acted(__name__)
        call.set("token_type_ids", _image_types(call, ids))


def add_image_types_to_rollout(call: Call) -> None:
    """Adds token types to `generate`, which may build the mask, or encode the images, before any forward."""
    ids = next(filter(_are_ids, (call.get("inputs"), call.get("input_ids"))), None)
    if call.get("token_type_ids") is not None or ids is None or not _attends_within_images(call):
        return
    if call.get("pixel_values") is not None and _takes_image_types(type(call.instance)):
        acted(__name__)
        call.set("token_type_ids", _image_types(call, ids))


def add_text_kinds_in_training(call: Call) -> None:
    """Adds all-text token types to a training forward that has no media."""
    # Molmo2 refuses a training forward without them, though its own decode steps leave them out.
    ids, has_media = call.get("input_ids"), any("pixel" in name and v is not None for name, v in call.kwargs.items())
    if call.get("mm_token_type_ids") is not None or ids is None or not call.instance.training or has_media:
        return
    if not call.get("mm_encoder_outputs") or is_decoding(call, ids.shape[1]):
        acted(__name__)
        call.set("mm_token_type_ids", ids * 0)


def add_kinds_for_the_mask(call: Call) -> None:
    """Gemma 4's larger models find their images by the types, and 5.5 refuses any training forward without them."""
    ids, text = call.get("input_ids"), call.instance.config.get_text_config()
    if call.get("mm_token_type_ids") is not None or ids is None or text.use_bidirectional_attention != "vision":
        return
    has_media = call.get("pixel_values") is not None or call.get("pixel_values_videos") is not None
    if has_media or (call.instance.training and is_loaded_within("transformers", "<5.6")):
        acted(__name__)
        call.set("mm_token_type_ids", kinds_of(call.instance.config, ids))


def _masks_by_kinds(cls: type) -> bool:
    is_told = is_built_in(cls) and takes(cls, "forward", "mm_token_type_ids", "image_position_ids")
    return is_told and "use_bidirectional_attention" in names_used(cls, "forward")


def _demands_kinds(cls: type) -> bool:
    return any("`mm_token_type_ids` is required as a model input" in name for name in names_used(cls, "forward"))


def _takes_image_types(cls: type) -> bool:
    return takes(cls, "forward", "pixel_values", "token_type_ids")


def _takes_kinds(cls: type) -> bool:
    return takes(cls, "forward", "mm_token_type_ids", "image_grid_thw")


def _needs_types(subject: Subject) -> bool:
    is_told = subject.has_class(lambda cls: _takes_kinds(cls) or _demands_kinds(cls) or _masks_by_kinds(cls))
    return is_told or hasattr(subject.model.config, "mm_tokens_per_image")


FAULT = Fault(
    id="missing-token-types",
    kind="wrong",
    trigger="Passing images without the token types that the processor made.",
    effect="Without token types, M-RoPE models use flat positions and Gemma3 masks its images wrongly.",
    remedy="Missing token types are derived from the ids.",
    affects={"transformers": ">=4.50"},
    harms=_needs_types,
    stock_runs=[{"trl": "<0.24"}, {"transformers": ">=5.3", "trl": "<0.29.1"}],
    errors=[
        "Multimodal data was passed (via `image_grid_thw` or `video_grid_thw`) but `mm_token_type_ids` is missing",
        "`token_type_ids` is required as a model input when training",
        "`mm_token_type_ids` is required as a model input when training",
    ],
    upstream=["https://github.com/huggingface/trl/issues/5279"],
    fixes=[
        EachClass(
            "forward",
            where=_takes_kinds,
            expects={"qwen2_vl.Qwen2VLModel": ">=5.3"},
            prepare=add_kinds,
            place=places.Forward.TOKEN_TYPES,
        ),
        EachClass("_prepare_position_ids_for_generation", where=_takes_kinds, prepare=add_kinds_to_rollout),
        EachClass(
            "forward",
            where=_takes_image_types,
            expects={"gemma3.Gemma3ForConditionalGeneration": ">=4.50"},
            prepare=add_image_types,
            place=places.Forward.TOKEN_TYPES,
        ),
        EachClass(
            "forward",
            where=_takes_image_types,
            prepare=add_image_types_in_training,
            place=places.Forward.TOKEN_TYPES,
            only_on={"transformers": ">=5.0,<5.6"},
        ),
        EachClass(
            "forward", where=_demands_kinds, prepare=add_text_kinds_in_training, place=places.Forward.TOKEN_TYPES
        ),
        EachClass(
            "forward",
            where=_masks_by_kinds,
            expects={"gemma4.Gemma4Model": ">=5.5"},
            prepare=add_kinds_for_the_mask,
            place=places.Forward.TOKEN_TYPES,
        ),
        Wrap(GENERATE, prepare=add_image_types_to_rollout, place=places.Generate.IMAGE_TYPES),
    ],
)
