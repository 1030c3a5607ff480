"""LLaVA compares the first row's image tokens with one image's features, and so rejects most multi-image batches."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.subject import built_on
from vlfix.patches.images._mergers import scatter_checked


def merge_images_first(call: Call) -> None:
    model, ids, pixels = call.instance, call.get("input_ids"), call.get("pixel_values")
    if pixels is None or ids is None or call.get("inputs_embeds") is not None:
        return
    slots, each = ids == model.config.image_token_index, model.config.image_seq_length
    if slots[0].sum() == each or slots.sum(1).max() < each:  # stock takes these; the second is an old-style prompt
        return
    options = {name: call.get(name) for name in ("vision_feature_layer", "vision_feature_select_strategy")}
    options = {name: getattr(model.config, name) if value is None else value for name, value in options.items()}
    features = model.get_image_features(pixels, **options).flatten(0, 1)
    acted(__name__)
    call.set("inputs_embeds", scatter_checked(model.get_input_embeddings()(ids), slots, features))
    call.set("input_ids", None)
    call.set("pixel_values", None)


FAULT = Fault(
    id="image-token-count",
    kind="crash",
    trigger="Giving LLaVA a batch whose first row has no image, or several.",
    setting="rows without an image",
    effect="LLaVA rejects a batch whose first row does not have exactly one image.",
    remedy="Image tokens are counted over the whole batch.",
    affects={"transformers": ">=4.46,<4.46.2"},
    harms=built_on("llava"),
    stock_runs=(),
    errors=[
        ErrorPattern(
            f"{errors.IMAGE_TOKENS}: tokens: 576, features: 1152",
            inside=["modeling_llava.py"],
            sizes=lambda *counts: 0 in counts or max(counts) % min(counts) == 0,
        )
    ],
    fixes=[
        Wrap(
            "transformers.models.llava.modeling_llava:LlavaForConditionalGeneration.forward",
            prepare=merge_images_first,
            place=places.Forward.IMAGE_EMBEDDINGS,
            needs=("pixel_values", "inputs_embeds"),
        )
    ],
)
