"""Every fault record: one for each public module of `vlfix.patches`."""

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Iterable

from . import patches
from ._fault import Fault


@functools.cache
def faults() -> tuple[Fault, ...]:
    names = [module.name for module in pkgutil.iter_modules(patches.__path__) if not module.name.startswith("_")]
    return tuple(importlib.import_module(f"{patches.__name__}.{name}").FAULT for name in sorted(names))


def checked_ids(ids: Iterable[str], argument: str) -> set[str]:
    """The ids as a set. A bare string counts as one id."""
    if not isinstance(ids, Iterable):
        raise TypeError(f"`{argument}` takes a list of fault ids, not {ids!r}")
    chosen = {ids} if isinstance(ids, str) else set(ids)
    valid = [fault.id for fault in faults()]
    if unknown := sorted(map(str, chosen.difference(valid))):
        close = difflib.get_close_matches(unknown[0], valid, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown fault id in {argument}: {', '.join(unknown)}.{hint} Valid ids: {', '.join(valid)}")
    return chosen
