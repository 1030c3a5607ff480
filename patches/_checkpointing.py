"""The two kinds of checkpointing that a model can be under: transformers' flags, and torch's wrappers."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from ._models import Module, submodules

FLAG = "gradient_checkpointing"
FUNCTION = "_gradient_checkpointing_func"

_lock = threading.Lock()
_pauses: Counter[Module] = Counter()
_flag_before_pause: dict[Module, dict[str, object]] = {}


def is_flagged(module: Module) -> bool:
    return bool(vars(module).get(FLAG, getattr(type(module), FLAG, False) is True))


def is_wrapped(module: Module) -> bool:
    """torch's `checkpoint_wrapper`, or its composable `checkpoint`."""
    state = module.__dict__
    if "checkpoint_fn" in state and "checkpoint_impl" in state:
        return True
    return any(
        getattr(hook, "__module__", "") == "torch.distributed._composable.checkpoint_activation"
        for hook in module._forward_pre_hooks.values()
    )


@contextlib.contextmanager
def paused(model: Module) -> Iterator[None]:
    """Clear the flags for a while. Pauses may overlap across threads: the last one out restores them."""
    with _lock:
        modules = {module for module in submodules(model) if is_flagged(module) or module in _pauses}
        for module in modules.difference(_pauses):
            _flag_before_pause[module] = {FLAG: vars(module)[FLAG]} if FLAG in vars(module) else {}
            vars(module)[FLAG] = False
        _pauses.update(modules)
    try:
        yield
    finally:
        with _lock:
            _pauses.subtract(modules)
            for module in [module for module in modules if not _pauses[module]]:
                del _pauses[module], vars(module)[FLAG]
                vars(module).update(_flag_before_pause.pop(module))
