"""`get_rope_index` loses a video's time steps.

Releases round the seconds between frames down to a whole number, give every frame the same time, or let the text
after a long video start inside it. Inputs without a video keep the stock code.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, EachClass, ErrorPattern, Fault
from vlfix._seams import errors, places
from vlfix._seams.models import takes
from vlfix._seams.rope_index import has_plain_rope_index, recompute_positions
from vlfix._seams.subject import having


def place_videos(call: Call) -> object:
    # Before token types came in, only the models that pace their frames in seconds were wrong.
    is_at_risk = call.accepts("second_per_grid_ts") or call.accepts("mm_token_type_ids")
    positions = recompute_positions(call) if is_at_risk and call.get("video_grid_thw") is not None else DECLINED
    acted(__name__, positions is not DECLINED)
    return positions


def _is_at_risk(cls: type) -> bool:
    return any(takes(cls, "get_rope_index", name) for name in ("second_per_grid_ts", "mm_token_type_ids"))


FAULT = Fault(
    id="video-positions",
    kind="wrong",
    trigger="Giving a Qwen-VL or GLM-4V model a video.",
    setting="video",
    effect="Video frames get wrong M-RoPE positions; at two frames a second or more they all share one time.",
    remedy="Inputs with a video get their positions from the M-RoPE rule.",
    affects={"transformers": ">=4.52,<5.27"},
    harms=having(_is_at_risk),
    stock_runs=[{"trl": ">=0.25"}],
    errors=[ErrorPattern("StopIteration", inside=errors.IN_POSITIONS, needs_a_traceback=True)],
    upstream=["https://github.com/huggingface/transformers/issues/48669"],
    fixes=[
        EachClass(
            "get_rope_index",
            where=has_plain_rope_index,
            expects={"qwen2_5_vl.Qwen2_5_VLModel": ">=4.52"},
            replace=place_videos,
            place=places.RopeIndex.VIDEOS,
        )
    ],
)
