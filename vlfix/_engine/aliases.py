"""Replaces a module-level function wherever it has been imported by name."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

# These lie beneath transformers and TRL, so they hold no alias of theirs. They are most of what a sweep would read.
_FOUNDATIONS = {"torch", "torchvision", "triton", "numpy", "scipy", "sympy", "mpmath", "pandas", "pyarrow", "networkx"}


class _Sweeps(threading.local):
    kept: dict[tuple[str, int], list[tuple[dict[Any, object], set[int]]]] | None = None
    """By home and by the number of modules: each namespace, with the identities of its values."""


_sweeps = _Sweeps()


@contextlib.contextmanager
def reading_each_module_once() -> Iterator[None]:
    """Serves a block that replaces many functions, and in which no other code makes an alias."""
    outer, _sweeps.kept = _sweeps.kept, {}
    try:
        yield
    finally:
        _sweeps.kept = outer


def _namespaces(home: str) -> Iterator[dict[Any, object]]:
    """Yields all modules' namespaces, or else those that count only for a function of this package."""
    for name, module in sys.modules.copy().items():  # a list of pairs would set off a full garbage collection
        package = name.partition(".")[0]
        if (package == home if home else package not in _FOUNDATIONS) and issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # never wakes a lazy module
            yield from [namespace] if not home or home in _FOUNDATIONS else ()
            yield from [value for value in list(namespace.values()) if type(value) is dict] if home else ()


def replace_aliases(old: object, new: object) -> None:
    """Replaces a function, by identity, in each `from x import f` and each module-level table that has kept it."""
    kept = {} if _sweeps.kept is None else _sweeps.kept
    for home in dict.fromkeys(("", str(getattr(old, "__module__", "")).partition(".")[0])):
        if (key := (home, len(sys.modules))) not in kept:
            kept[key] = [(namespace, set(map(id, namespace.values()))) for namespace in _namespaces(home)]
        for namespace, identities in kept[key]:
            if id(old) in identities:
                namespace.update({name: new for name, value in namespace.copy().items() if value is old})
                identities.add(id(new))
