"""`get_rope_index` loses a video's time steps.

Releases round the seconds between frames down to a whole number, give every frame the same time, or let the text
after a long video start inside it. Inputs without a video keep the stock code.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault

from ._mrope import by_the_rule, follows_the_rule


def place_videos(call: Call) -> Any:
    # Before token types came in, only the models that pace their frames in seconds were wrong.
    is_at_risk = call.accepts("second_per_grid_ts") or call.accepts("mm_token_type_ids")
    return by_the_rule(call) if is_at_risk and call.get("video_grid_thw") is not None else call.run()


FAULT = Fault(
    id="video-positions",
    effect="Video frames get wrong M-RoPE positions; at two frames a second or more they all share one time.",
    remedy="Inputs with a video get their positions from the M-RoPE rule.",
    affects={"transformers": ">=4.52,<5.27"},
    upstream=["https://github.com/huggingface/transformers/issues/48669"],
    fixes=[EachClass("get_rope_index", where=follows_the_rule, around=place_videos)],
    probe="positions:of_videos",
)
