"""Gemma 4's tower for sound reads its attention mask as true where a frame is seen.

Under eager attention it gets a mask that is 0 there, so each frame sees only those that it should not.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams.models import is_built_in, names_used

_METHOD = "_convert_4d_mask_to_blocked_5d"


def as_booleans(call: Call) -> None:
    if (mask := call.get("mask_4d")).is_floating_point():
        acted(__name__)
        call.set("mask_4d", mask == 0)


FAULT = Fault(
    id="sound-mask",
    kind="wrong",
    trigger="Giving Gemma 4 a sound, with eager attention.",
    setting="sound",
    effect="A sound's attention mask is inverted, so its features are wrong.",
    remedy="The tower gets the mask in the form that it reads.",
    affects={"transformers": ">=5.5,<5.21"},
    stock_runs=(),
    fixes=[
        EachClass(
            _METHOD,
            where=lambda cls: is_built_in(cls) and "finfo" not in names_used(cls, _METHOD),
            prepare=as_booleans,
            needs=("mask_4d",),
            expects={"gemma4.Gemma4AudioModel": "<5.20"},
        )
    ],
)
