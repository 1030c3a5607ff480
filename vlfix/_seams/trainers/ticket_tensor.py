"""The tensor class of tickets. It keeps its rows' media alive wherever a replay buffer or a resampler takes it.

A key beside `pixel_values` would not do, since such code copies only the keys that it knows.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves, tree_map_only

from vlfix._seams.trainers.tickets import Stub, has_the_shape, intact_stubs


class Tickets(torch.Tensor):
    vlfix_stubs: tuple[Stub, ...] = ()

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function in (torch.Tensor.__setitem__, torch.Tensor.copy_):
                _adopt(args[0])
            # A marked `_base` would be a view with a base of its own, which torch.compile follows without end.
            if function in get_default_nowrap_functions() or not any(map(torch.is_tensor, tree_leaves(result))):
                return result
            is_derived = bool(args) and isinstance(args[0], Tickets)  # unlike `pixels.to(tickets)`
            return tree_map_only(torch.Tensor, functools.partial(_marked, is_derived), result)

    def __deepcopy__(self, _: object) -> object:
        return self.clone()


def _still_held(tensor: torch.Tensor) -> tuple[Stub, ...]:
    return tuple(filter(None, intact_stubs(tensor)))


def holding(tensor: torch.Tensor, stubs: Iterable[Stub]) -> Tickets:
    tickets = tensor if isinstance(tensor, Tickets) else tensor.as_subclass(Tickets)
    tickets.vlfix_stubs = tuple(stubs)
    return tickets


def _adopt(written: torch.Tensor) -> None:
    """Makes a tensor hold the stubs of the tickets that were written into it, as TRL's `pad` and ring buffers do."""
    buffer = written if written._base is None else written._base
    if stubs := _still_held(written):
        stubs = tuple({*getattr(buffer, "vlfix_stubs", ()), *stubs})
        has_overwritten_many = len(stubs) > 2 * buffer.numel() // written.shape[-2:].numel()
        buffer.__class__ = Tickets
        holding(buffer, _still_held(buffer) if has_overwritten_many else stubs)


def _marked(is_derived: bool, result: torch.Tensor) -> torch.Tensor:
    """Marks a result that could pass for pixels, so that it is refused by name. A mean or a comparison stays plain."""
    could_be_pixels = result.is_floating_point() and (has_the_shape(result) or (is_derived and result.ndim > 1))
    return holding(result, _still_held(result)) if could_be_pixels else result
