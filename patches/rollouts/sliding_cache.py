"""Gemma3's sliding cache starts to roll one token early, when its last slot is still free.

The oldest token is lost, and an empty slot takes its place. That happens at the end of every short rollout, and at
the window's edge in a long one. Rolling the other way first cancels it, and needs no value on the host.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.subject import built_on


def cancel_early_roll(call: Call) -> None:
    import torch

    slots, size = call.get("cache_position"), call.get("max_cache_len")
    if len(slots) > size:
        return
    acted(__name__, slots[-1] == size - 1)
    order = (torch.arange(size, device=slots.device) - (slots[-1] == size - 1).long()) % size
    for name in ("k_out", "v_out"):
        call.set(name, call.get(name)[:, :, order.to(call.get(name).device)])


FAULT = Fault(
    id="sliding-cache",
    kind="wrong",
    trigger="Generating with Gemma3.",
    setting="rows longer than the sliding window",
    effect="Gemma3's cached rollout forgets a token when its sliding cache fills up.",
    remedy="The cache rolls only once it is full.",
    affects={"transformers": ">=4.50,<4.52"},
    harms=built_on("gemma2", "gemma3", "cohere2"),
    stock_runs=(),
    fixes=[
        Wrap(
            "transformers.cache_utils:HybridCache._sliding_update",
            prepare=cancel_early_roll,
            needs=("cache_position", "k_out", "v_out", "max_cache_len"),
        )
    ],
)
