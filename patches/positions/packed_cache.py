"""transformers finds a pack by its positions only in a call that has no KV cache, and makes a cache by default.

The samples then read each other, unless checkpointing happens to have turned the cache off. A pack now makes none.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.forward import holds_no_values, is_compiling
from vlfix._seams.models import cache_of, is_built_in, is_model, takes
from vlfix._seams.rope_index import computes_positions
from vlfix._seams.trainers.redeeming import names_media


def _is_a_vlm_with_plain_positions(cls: type) -> bool:
    if not is_model(cls) or not is_built_in(cls) or not takes(cls, "forward", "input_ids", "position_ids"):
        return False
    return names_media(cls) and not computes_positions(cls)


def leave_the_cache_out(call: Call) -> None:
    positions, model = call.get("position_ids"), call.instance
    if getattr(positions, "ndim", 0) != 2 or call.get("attention_mask") is not None:
        return
    if call.get("use_cache") is not None or cache_of(call) is not None or holds_no_values(positions) or is_compiling():
        return
    config = model.config.get_text_config()
    if "flash" in str(config._attn_implementation) or not getattr(config, "use_cache", False):  # flash finds it anyway
        return
    if (positions[:, 1:] == positions[:, :1]).logical_and(positions.diff() < 0).any():
        acted(__name__)
        call.set("use_cache", False)


FAULT = Fault(
    id="packed-cache",
    kind="wrong",
    trigger="Packing several samples into one row of LLaVA, Gemma or another VLM without M-RoPE, with use_cache unset.",
    setting="packing",
    effect="Each packed sample attends to those before it.",
    remedy="The call makes no KV cache, and transformers then keeps the samples apart.",
    affects={"transformers": ">=4.54"},
    stock_runs=(),
    fixes=[
        EachClass(
            "forward",
            where=_is_a_vlm_with_plain_positions,
            expects={"llava.LlavaModel": ">=4.54"},
            prepare=leave_the_cache_out,
            place=places.Forward.PACK_CACHE,
        )
    ],
)
