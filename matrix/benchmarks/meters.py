"""Counts what a step costs on a GPU as well as on a CPU: FLOPs, reads of a tensor by the host, and Python calls."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class Flops(TorchDispatchMode):
    """torch's formulas, and those that it lacks: the CPU's attention kernel, the fused head's and the experts'."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function._overloadpacket.__name__
        if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
            queries, keys = args[1:3] if name.endswith("backward") else args[:2]
            self.total += (10 if name.endswith("backward") else 4) * queries.numel() * keys.shape[-2]
        elif formula := flop_registry.get(function._overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        elif name in ("addmm_", "_grouped_mm", "grouped_mm_fallback"):
            left, right = args[name == "addmm_" :][:2]
            self.total += 2 * left.numel() * right.shape[-1]
        return result


class HostReads(TorchFunctionMode):
    """The calls that would wait for a GPU. `own` are those that the speed-ups make themselves."""

    _NAMES = frozenset("item tolist equal nonzero unique cpu __bool__ __int__ __float__ __index__".split())  # noqa: SIM905
    total = own = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        indices = (args[1] if isinstance(args[1], tuple) else args[1:2]) if name == "__getitem__" else ()
        if name in self._NAMES or any(getattr(index, "dtype", None) is torch.bool for index in indices):
            self.total += 1
            self.own += sys._getframe(1).f_globals["__name__"].startswith("vlfix.patches.speedups")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def python_calls() -> Iterator[list[int]]:
    """Yields a list whose one entry is the count so far."""
    count = [0]

    def see(_: object, event: str, __: object) -> None:
        count[0] += event == "call"

    sys.setprofile(see)
    try:
        yield count
    finally:
        sys.setprofile(None)
