"""In Gemma 4's larger models, an image's tokens see each other in the sliding layers alone, and within their window.

transformers 5.9 to 5.12 let them do so in the global layers too. Up to 5.12, they also see past the window.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.upstream import Config

_MASKS = "transformers.masking_utils"


def _attends_within_images(config: Config) -> bool:
    is_gemma_4 = (
        getattr(config, "model_type", None) == "gemma4_text"
    )  # the unified model has one mask for all its layers
    return is_gemma_4 and getattr(config, "use_bidirectional_attention", None) == "vision"


def keep_it_causal(call: Call) -> None:
    if (blocks := call.get("block_sequence_ids")) is not None and _attends_within_images(call.get("config")):
        acted(__name__, blocks >= 0)
        call.set("block_sequence_ids", None)


def keep_to_the_window(call: Call, mask: Any) -> object:
    import torch

    config = call.get("config")
    if not _attends_within_images(config) or not torch.is_tensor(mask) or mask.ndim != 4:
        return mask
    if mask.shape[-2] <= config.sliding_window or mask.shape[-2] != mask.shape[-1]:
        return mask
    is_too_far = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril(-config.sliding_window)
    narrowed = mask.masked_fill(is_too_far, torch.finfo(mask.dtype).min if mask.is_floating_point() else False)
    acted(__name__, narrowed != mask)
    return narrowed


FAULT = Fault(
    id="image-layers",
    kind="wrong",
    trigger="Giving images to one of the Gemma 4 models that attend both ways inside them.",
    effect="An image's tokens see each other where the released model's do not, so every log-prob after them is off.",
    remedy="Two-way attention stays in the sliding layers, and inside their window.",
    affects={"transformers": ">=5.5,<5.13"},
    harms=lambda subject: _attends_within_images(subject.model.config.get_text_config()),
    stock_runs=[{"transformers": ">=5.9"}],
    upstream=["https://github.com/huggingface/transformers/issues/46711"],
    fixes=[
        Wrap(
            f"{_MASKS}:create_causal_mask",
            prepare=keep_it_causal,
            place=places.Mask.IMAGE_LAYERS,
            needs=("config", "block_sequence_ids"),
            only_on={"transformers": ">=5.9"},
        ),
        Wrap(f"{_MASKS}:create_sliding_window_causal_mask", after=keep_to_the_window, needs=("config",)),
    ],
)
