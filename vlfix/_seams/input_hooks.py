"""The forward hooks that `enable_input_require_grads` puts on a model's embeddings.

transformers, TRL and PEFT ask for them to make checkpointing work. A user who asks may want anything of them, such as
gradients of activations, so the fixes leave those alone.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fix
from vlfix._seams import places
from vlfix._seams.models import submodules
from vlfix._seams.upstream import Module

METHOD = "enable_input_require_grads"
NAME = "make_inputs_require_grads"
_LIBRARIES = ("transformers", "trl", "peft")


def _hooks(model: Module) -> dict[int, tuple[Module, Any]]:
    pairs = ((module, *pair) for module in submodules(model) for pair in module._forward_hooks.items())
    return {key: (module, hook) for module, key, hook in pairs if getattr(hook, "__name__", "") == NAME}


def _is_called_by_a_library() -> bool:
    frame: Any = sys._getframe()
    while (
        package := frame.f_globals.get("__name__", "").partition(".")[0]
    ) == "vlfix" or frame.f_code.co_name == METHOD:
        frame = frame.f_back
    return package in _LIBRARIES


def _note_who_asked(call: Call) -> object:
    earlier, result = _hooks(call.instance), call.run()
    if _is_called_by_a_library():
        for key, (_, hook) in _hooks(call.instance).items():
            if key not in earlier and inspect.isfunction(hook):
                vars(hook)["is_implicit"] = True
    return result


def implicit_hooks(model: Module) -> dict[Module, dict[int, Any]]:
    """Returns each module with the hooks that a library asked for, by their key, oldest first."""
    found: dict[Module, dict[int, Any]] = {}
    for key, (module, hook) in _hooks(model).items():
        if getattr(hook, "is_implicit", False):
            found.setdefault(module, {})[key] = hook
    return found


def after_hooking(edit: Callable[[Call], Any], place: places.InputHooks) -> list[Fix]:
    """Returns the fixes that run `edit` as an `around`, in which `implicit_hooks` knows the call's new hooks."""
    return [
        EachClass(METHOD, around=edit, place=place),
        EachClass(METHOD, around=_note_who_asked, place=places.InputHooks.WHO_ASKED),
    ]
