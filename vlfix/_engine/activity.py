"""Counts the calls in which each fault's fix has changed something."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

_counts: dict[tuple[str, object, bool], Any] = {}
"""By fault, device and credit. A count that depends on a tensor stays on that tensor's device until it is asked for."""


def acted(fault: str, where: Any = True, *, earns_credit: bool = True) -> None:
    """Counts one call, if `where` is true, or true anywhere. `fault` is an id, or the name of its module.

    A call earns no credit in a run's closing lines if stock's numbers may well have been the same.
    """
    torch: Any = sys.modules.get("torch")
    if torch and torch.compiler.is_compiling():  # a count in the graph would be a reason to compile it again
        return
    if type(where) is not bool:
        # Meta, fake and traced tensors hold no values, and one from inside `vmap` may not leave it.
        is_plain = type(where) is torch.Tensor and not where.is_meta and not torch.jit.is_tracing()
        if not is_plain or torch._C._functorch.is_functorch_wrapped_tensor(where):
            return
        where = where.any().long()
    key = fault.rpartition(".")[2].replace("_", "-"), getattr(where, "device", None), earns_credit
    _counts[key] = _counts.get(key, 0) + where


def count_of(fault_id: str) -> int:
    return sum(int(count) for (fault, *_), count in list(_counts.items()) if fault == fault_id)


def credits() -> Counter[str]:
    found = Counter[str]()
    for (fault, _, earns_credit), count in list(_counts.items()):
        found[fault] += int(count) if earns_credit else 0
    return found


def forget() -> None:
    _counts.clear()


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leaves vlfix's own passes out."""
    before = dict(_counts)
    try:
        yield
    finally:
        _counts.clear()
        _counts.update(before)
