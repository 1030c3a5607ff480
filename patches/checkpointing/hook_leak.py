"""Switching checkpointing on hooks the embeddings, and switching it off leaves the hooks. TRL does both every step.

The newest hook on each module stays, since it is the one that `disable_input_require_grads` knows.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.input_hooks import after_hooking, implicit_hooks


def keep_newest(call: Call) -> object:
    result = call.run()
    for module, hooks in implicit_hooks(call.instance).items():
        for key in list(hooks)[:-1]:
            acted(__name__)
            del module._forward_hooks[key]
    return result


FAULT = Fault(
    id="hook-leak",
    kind="waste",
    trigger="Training for many steps with checkpointing on.",
    effect="Every step adds hooks to the model, so each forward is slower than the last.",
    remedy="An embedding keeps one such hook.",
    affects={"transformers": ">=5"},
    fixes=[*after_hooking(keep_newest, place=places.InputHooks.HOOK_LEAK)],
)
