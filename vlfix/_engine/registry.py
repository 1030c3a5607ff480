"""Every fault record: one for each public module in the folders of `vlfix.patches`."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable

from vlfix import _settings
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


def fault_named(fault_id: str) -> Fault:
    return faults()[list(modules()).index(fault_id)]


def checked_ids(ids: Iterable[str], argument: str) -> set[str]:
    """Returns the ids as a set. A bare string counts as one id."""
    if not isinstance(ids, Iterable):
        raise TypeError(f"`{argument}` takes a list of fault ids, not {ids!r}")
    chosen = set(map(_settings.as_an_id, [ids] if isinstance(ids, str) else ids))
    valid = [fault.id for fault in faults()]
    if unknown := sorted(chosen.difference(valid)):
        hint = _settings.nearest(unknown[0], valid) or " `vlfix status --json` lists the ids."
        raise ValueError(f"Unknown fault id in {argument}: {', '.join(unknown)}.{hint}")
    return chosen
