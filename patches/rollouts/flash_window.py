"""transformers gives flash attention a sliding window as the number of earlier tokens, and the window counts the token.

Each token then attends to one token more than it does under eager attention, sdpa or a sliding cache.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.attention import FLASH_FORWARD


def count_the_token_itself(call: Call) -> None:
    window = call.get("sliding_window")
    if window and call.get("is_causal") and call.get("key_states").shape[1] > window:
        acted(__name__)
        call.set("sliding_window", window - 1)


FAULT = Fault(
    id="flash-window",
    kind="wrong",
    trigger="Using flash attention on rows that are longer than the model's sliding window.",
    setting="flash attention",
    effect="With flash attention, each token sees one token more than its sliding window holds.",
    remedy="The kernel gets the model's window.",
    affects={"transformers": ">=4.50,<4.56"},
    requires=["flash-sinks"],
    harms=lambda subject: getattr(subject.model.config.get_text_config(), "sliding_window", None),
    stock_runs=(),
    fixes=[
        Wrap(
            FLASH_FORWARD,
            prepare=count_the_token_itself,
            place=places.Flash.WINDOW,
            needs=("sliding_window", "is_causal", "key_states"),
        )
    ],
)
