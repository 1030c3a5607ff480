"""Qwen2-VL's first releases compute M-RoPE positions only inside generate(), so the loss sees flat ones."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.models import is_decoding
from vlfix._seams.rope_index import POSITION_MODELS, computes_positions, has_grids


def add_positions(call: Call) -> None:
    ids, mask = call.get("input_ids"), call.get("attention_mask")
    if call.get("position_ids") is not None or ids is None or not has_grids(call) or is_decoding(call, ids.shape[1]):
        return
    if mask is None or mask.ndim == 2:
        acted(__name__)
        grids = {name: call.get(name) for name in ("image_grid_thw", "video_grid_thw")}
        mask = ids.new_ones(ids.shape) if mask is None else mask
        call.set("position_ids", call.instance.get_rope_index(ids, **grids, attention_mask=mask)[0])


FAULT = Fault(
    id="training-positions",
    kind="wrong",
    trigger="Training Qwen2-VL on images.",
    setting="a trainer of your own",
    effect="Qwen2-VL trains on flat positions, while its rollouts use M-RoPE.",
    remedy="A forward with images and no positions gets them from get_rope_index.",
    affects={"transformers": ">=4.45,<4.47"},
    stock_runs=(),
    upstream=["https://github.com/QwenLM/Qwen3-VL/issues/488"],
    fixes=[
        EachClass(
            "forward",
            where=computes_positions,
            expects=POSITION_MODELS,
            prepare=add_positions,
            place=places.Forward.POSITIONS,
        )
    ],
)
