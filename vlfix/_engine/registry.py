"""Every fault record: one for each public module in the folders of `vlfix.patches`."""

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Iterable

from vlfix._engine.records import Fault


@functools.cache
def modules() -> dict[str, str]:
    """Returns each fault's id, and the name of its module. Its probe's has `_probe` added."""
    found = pkgutil.walk_packages(importlib.import_module("vlfix.patches").__path__, "vlfix.patches.")
    names = {each.name.rpartition(".")[2]: each.name for each in found if not each.ispkg}
    public = sorted(name for name in names if not name.startswith("_") and not name.endswith("_probe"))
    return {name.replace("_", "-"): names[name] for name in public}


@functools.cache
def faults() -> tuple[Fault, ...]:
    return tuple(importlib.import_module(name).FAULT for name in modules().values())


def checked_ids(ids: Iterable[str], argument: str) -> set[str]:
    """Returns the ids as a set. A bare string counts as one id."""
    if not isinstance(ids, Iterable):
        raise TypeError(f"`{argument}` takes a list of fault ids, not {ids!r}")
    chosen = {ids} if isinstance(ids, str) else set(ids)
    valid = [fault.id for fault in faults()]
    if unknown := sorted(map(str, chosen.difference(valid))):
        close = difflib.get_close_matches(unknown[0], valid, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown fault id in {argument}: {', '.join(unknown)}.{hint} Valid ids: {', '.join(valid)}")
    return chosen
