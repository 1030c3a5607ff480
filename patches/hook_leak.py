"""Switching checkpointing on hooks the embeddings, and switching it off leaves the hooks. TRL does both every step.

The newest hook on each module stays, since it is the one that `disable_input_require_grads` knows.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault

from ._input_hooks import input_hooks


def keep_newest(call: Call) -> Any:
    result = call.run()
    for module, hooks in input_hooks(call.instance):
        for key in list(hooks)[:-1]:
            del module._forward_hooks[key]
    return result


FAULT = Fault(
    id="hook-leak",
    effect="Every step adds hooks to the model, so each forward is slower than the last.",
    remedy="An embedding keeps one such hook.",
    affects={"transformers": ">=5"},
    fixes=[EachClass("enable_input_require_grads", around=keep_newest)],
    probe="gradients:hook_growth",
)
