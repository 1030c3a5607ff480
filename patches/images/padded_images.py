"""In Mllama, a token that comes before the first image attends to all of the row's image slots alike.

Beside a row with more images, those include the blank slots that pad it.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.subject import built_on


def hide_the_blank_slots(call: Call, result: Any) -> object:
    """Masks the blank images that pad a row."""
    # `given` is [rows, tokens, images, tiles], and `mask` is additive, [rows, 1, tokens, all their vision tokens].
    import torch

    given, (mask, *others) = call.get("cross_attention_mask"), result
    if mask is None or given.shape[2] == 1:
        return result
    is_read = given.bool().any(3).any(1)
    is_blank = is_read.flip(1).cumsum(1).flip(1).eq(0) & is_read.any(1, keepdim=True)
    acted(__name__, is_blank)
    is_blank = is_blank.repeat_interleave(mask.shape[-1] // given.shape[2], 1)[:, None, None]
    return mask.masked_fill(is_blank.to(mask.device), torch.finfo(mask.dtype).min), *others


FAULT = Fault(
    id="padded-images",
    kind="wrong",
    trigger="Giving Mllama rows with different numbers of images.",
    setting="several images a row",
    effect="In Mllama, the text before a row's first image reads the blank images that pad the row.",
    remedy="Those images are masked.",
    affects={"transformers": ">=4.45"},
    harms=built_on("mllama"),
    stock_runs=[{"trl": ">=0.24"}],
    fixes=[
        Wrap(
            "transformers.models.mllama.modeling_mllama:_prepare_cross_attention_mask",
            after=hide_the_blank_slots,
            needs=("cross_attention_mask",),
        )
    ],
)
