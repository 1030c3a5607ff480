"""The forward hooks that `enable_input_require_grads` puts on a model's embeddings."""

from collections.abc import Iterator
from typing import Any

from ._models import Module, submodules

NAME = "make_inputs_require_grads"


def input_hooks(model: Module) -> Iterator[tuple[Module, dict[int, Any]]]:
    """Each hooked module, with those hooks by their key, oldest first."""
    for module in dict.fromkeys(submodules(model)):
        hooks = {key: hook for key, hook in module._forward_hooks.items() if getattr(hook, "__name__", "") == NAME}
        if hooks:
            yield module, hooks
