"""The two kinds of checkpointing that a model can be under: transformers' flags, and torch's wrappers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import cast

from vlfix._seams.upstream import Module

FLAG = "gradient_checkpointing"
FUNCTION = "_gradient_checkpointing_func"
REENTRANT = "torch.utils.checkpoint:CheckpointFunction.apply"
"""Its arguments are positional only: the class, the function, `preserve_rng_state`, and the function's inputs."""


def is_flagged(module: Module) -> bool:
    return bool(vars(module).get(FLAG, getattr(type(module), FLAG, False) is True))


def is_hooked(module: Module) -> bool:
    """Says whether the module is under torch's composable `checkpoint`."""
    return any(
        getattr(hook, "__module__", "") == "torch.distributed._composable.checkpoint_activation"
        for hook in module._forward_pre_hooks.values()
    )


def is_wrapped(module: Module) -> bool:
    """Says whether the module is under torch's `checkpoint_wrapper`, or its composable `checkpoint`."""
    return ("checkpoint_fn" in vars(module) and "checkpoint_impl" in vars(module)) or is_hooked(module)


def is_tracked(value: object) -> bool:
    return getattr(value, "requires_grad", False) is True


def layers_behind(function: object, depth: int = 0) -> Iterator[Module]:
    """Yields the modules that a checkpointed function may run."""
    import torch

    if isinstance(function, torch.nn.Module):
        yield cast(Module, function)
    elif depth < 3:
        parts = [getattr(function, "__self__", None)]
        if isinstance(function, functools.partial):
            parts += [function.func, *function.args[:1]]
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # an empty cell
                parts.append(cell.cell_contents)
        for part in filter(callable, parts):
            yield from layers_behind(part, depth + 1)
