"""A padded row's new tokens are placed too early.

`rope_deltas` is measured against the padded length, but these releases add it to a position that leaves padding out.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.generate import PREPARE_INPUTS
from vlfix._seams.models import is_decoding, names_used


def count_padding_in(call: Call, inputs: dict[str, Any]) -> dict[str, object]:
    positions, slots = inputs.get("position_ids"), inputs.get("cache_position")
    deltas = getattr(getattr(call.instance, "model", None), "rope_deltas", None)
    if call.get("position_ids") is not None or positions is None or slots is None or deltas is None:
        return inputs
    if positions.ndim == 3 and len(positions) == 4 and is_decoding(call, len(slots)):
        right = slots + deltas.repeat_interleave(positions.shape[1] // len(deltas), 0).to(slots.device)
        acted(__name__, positions[1:] != right)
        positions[1:] = right
    return inputs


FAULT = Fault(
    id="decode-positions",
    kind="wrong",
    trigger="Generating from a batch of prompts of different lengths.",
    effect="In a padded batch, Qwen2-VL and Qwen2.5-VL generate from wrong positions.",
    remedy="New tokens are placed from their slot in the cache.",
    affects={"transformers": ">=4.54,<4.57"},
    upstream=["https://github.com/huggingface/transformers/issues/40136"],
    fixes=[
        EachClass(
            PREPARE_INPUTS,
            where=lambda cls: "get_rope_index" in names_used(cls, PREPARE_INPUTS),
            expects={"qwen2_vl.Qwen2VLForConditionalGeneration": ">=4.54"},
            after=count_padding_in,
            place=places.Decoding.POSITIONS,
        )
    ],
)
