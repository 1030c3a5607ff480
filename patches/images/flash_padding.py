"""Some towers build a dense padding mask unless their attention is named exactly `flash_attention_2`.

flash-attn 3 and the kernels from the Hub go through the same function under other names, and it takes a flat mask.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.attention import FLASH_FORWARD
from vlfix._seams.subject import built_on


def flatten_a_padding_mask(call: Call) -> None:
    mask = call.get("attention_mask")
    if getattr(mask, "ndim", 0) != 4 or not mask.is_floating_point() or call.get("is_causal"):
        return
    is_seen = mask == 0
    if (is_seen == is_seen[:, :1, :1]).all():
        acted(__name__)
        call.set("attention_mask", None if is_seen.all() else is_seen[:, 0, 0])


FAULT = Fault(
    id="flash-padding",
    kind="crash",
    trigger="Loading Idefics, SmolVLM, Aria or LFM2-VL with flash-attn 3, or with a flash kernel from the Hub.",
    setting="flash attention",
    effect="The tower hands the flash kernel a dense mask, and the first image crashes.",
    remedy="A dense mask that only hides padding is made flat.",
    affects={"transformers": ">=4.54,<5"},
    requires=["flash-sinks"],
    harms=built_on("idefics2", "idefics3", "smolvlm", "siglip2"),
    stock_runs=(),
    errors=[ErrorPattern(errors.OUT_OF_BOUNDS, inside=["_upad_input"], needs_a_traceback=True)],
    fixes=[
        Wrap(
            FLASH_FORWARD,
            prepare=flatten_a_padding_mask,
            place=places.Flash.PADDING,
            needs=("attention_mask", "is_causal"),
        )
    ],
)
