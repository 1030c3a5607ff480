"""Left padding changes a row's result in two kinds of model.

One scales its attention by each token's position, which counts the pads when the caller gives no positions. In the
other a convolution or a recurrence reads the pads: their mask is skipped for a single row, or is of the wrong kind.
"""

import sys

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.forward import holds_no_values, is_one_graph
from vlfix._seams.models import is_decoding, is_model, names_used, takes
from vlfix._seams.upstream import Tensor
from vlfix.patches.positions._column_scales import COLUMN_SCALES

_PATHS = ("forward", "slow_forward", "torch_forward")


def count_from_the_first_token(call: Call) -> None:
    mask, tokens = call.get("attention_mask"), call.get("inputs_embeds")
    tokens = call.get("input_ids") if tokens is None else tokens
    if call.get("position_ids") is not None or tokens is None or getattr(mask, "ndim", 0) != 2:
        return
    if mask.shape != tokens.shape[:2] or is_decoding(call, tokens.shape[1]) or holds_no_values(mask):
        return
    if is_one_graph() or not mask[:, 0].all():
        acted(__name__)
        call.set("position_ids", ((mask.cumsum(1) > 0).cumsum(1) - 1).clamp(min=0))


def _real_tokens(mask: Tensor, length: int) -> Tensor | None:
    """Returns which tokens are real, [rows, length], from a mask of tokens or of pairs."""
    if mask.ndim == 2:
        return mask.bool() if mask.shape[1] == length else None
    diagonal = mask[:, 0].diagonal(0, 1, 2) if mask.ndim == 4 and mask.shape[2] == length else None
    return diagonal == 0 if diagonal is not None and diagonal.is_floating_point() else diagonal


def blank_the_pads(call: Call) -> None:
    name = "hidden_states" if "hidden_states" in call.kwargs else call.parameters.names[1]
    hidden, mask = call.get(name), call.get("attention_mask")
    if not hasattr(mask, "ndim") or hidden is None or hidden.shape[1] == 1 or holds_no_values(hidden):
        return
    if (mask.ndim != 2 or len(mask) == 1) and (real := _real_tokens(mask, hidden.shape[1])) is not None:
        acted(__name__, ~real[:, 0])
        call.set(name, hidden * (real.cumsum(1) > 0)[..., None].to(hidden.dtype))


def _scales_by_position(cls: type) -> bool:
    return takes(cls, "forward", "position_ids") and "log" in names_used(cls, "forward")


def _has_a_layer_that_scales_by_position(cls: type) -> bool:
    if not is_model(cls) or not {"position_ids", "attention_mask", "rotary_emb"} <= names_used(cls, "forward"):
        return False
    neighbours = getattr(sys.modules.get(cls.__module__), "__dict__", {}).values()
    return any(
        isinstance(other, type) and "forward" in vars(other) and _scales_by_position(other) for other in neighbours
    )


def _masks_its_own_pads(cls: type) -> bool:
    is_named = any("apply_mask_to_padding_states" in names_used(cls, path) for path in _PATHS)
    return is_named and not is_model(cls) and "attention_mask" in names_used(cls, "forward")


FAULT = Fault(
    id="left-padding",
    kind="wrong",
    trigger="Training LFM2-VL, Qwen3.5, Llama 4 or a newer Mistral on prompts of different lengths.",
    effect="A row's result depends on how far it is padded on the left.",
    remedy="Positions count from a row's first token, and layers with a state read zeros before it.",
    affects={"transformers": ">=4.51"},
    fixes=[
        *COLUMN_SCALES,
        EachClass(
            "forward",
            where=_has_a_layer_that_scales_by_position,
            prepare=count_from_the_first_token,
            only_on={"transformers": ">=4.54"},
            place=places.Forward.LEFT_PADDING,
        ),
        EachClass(
            "forward",
            where=_masks_its_own_pads,
            expects={"lfm2.Lfm2ShortConv": ">=4.54"},
            prepare=blank_the_pads,
            only_on={"transformers": ">=4.54"},
            place=places.Forward.LEFT_PADDING,
        ),
    ],
)
