"""The `forward` that TRL puts on a model's instance, to score tokens without making all their logits."""

import functools
import types
from typing import Any

from vlfix._engine.wrappers import reachable
from vlfix._seams.models import is_model
from vlfix._seams.upstream import Module

UTILS = "trl.trainer.utils"


def has_the_fused_forward(model: Module) -> bool:
    if not is_model(type(model)) or "forward" not in vars(model):
        return False
    codes = [getattr(each, "__code__", None) for each in reachable(model.forward, model)]
    return any(code and code.co_name == "_fused_forward" for code in codes)


def for_a_copy(forward: Any, model: Module, caller: Module) -> Any:
    """Binds a `forward` to the model that is being called."""
    # `deepcopy` binds the outermost `forward` to the copy, and leaves those beneath it bound to the original.
    if getattr(forward, "__self__", None) is model:
        return types.MethodType(forward.__func__, caller)
    if isinstance(forward, functools.partial) and forward.args[:1] == (model,):  # accelerate's hook
        return functools.partial(forward.func, caller, *forward.args[1:], **forward.keywords)
    return forward
