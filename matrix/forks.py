"""Trainers that hold a copy of the installed TRL's code, as forks and Unsloth do. The copies are made at run time."""

import ast
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

import vlfix
from vlfix._engine.seam import seam_at

_numbers = itertools.count()


def wrapped_methods(cls: type) -> list[str]:
    """Every method of this trainer, or of a base, that some fix wraps on this stack."""
    vlfix.apply(strict=True, speedups=True)
    names = {name for base in cls.__mro__ for name in list(vars(base)) if seam_at(base, name)}
    vlfix.undo()
    return sorted(names)


@functools.cache
def _source(module_name: str) -> str:
    return inspect.getsource(sys.modules[module_name])


def _definition(cls: type) -> Any:
    return next(node for node in ast.parse(_source(cls.__module__)).body if getattr(node, "name", "") == cls.__name__)


def _built(definition: ast.ClassDef, home: str, **names: type) -> type:
    module = types.ModuleType(f"fork_{next(_numbers)}")
    vars(module).update({key: value for key, value in vars(sys.modules[home]).items() if key[:2] != "__"} | names)
    sys.modules[module.__name__] = module
    exec(ast.unparse(definition), vars(module))
    return getattr(module, definition.name)


def with_copies(methods: Iterable[str], cls: type, first_line: str = "") -> type:
    """A subclass whose methods never reach the originals. Each may begin with a line of its own."""
    original = cls
    for method in methods:
        owner = next(base for base in original.__mro__ if method in vars(base))
        (copied,) = (node for node in _definition(owner).body if getattr(node, "name", "") == method)
        for node in ast.walk(copied):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and not node.args:
                node.args = [ast.Name("Owner"), ast.Name("self")]
        copied.body[:0] = ast.parse(first_line).body
        definition: Any = ast.parse("class Fork(Base): pass").body[0]
        definition.body = [copied]
        cls = _built(definition, owner.__module__, Base=cls, Owner=owner)
    return cls


def passing_on(methods: Iterable[str], cls: type) -> type:
    """A subclass whose overrides only call the originals, as one that logs does."""
    override = "    def {0}(self, *args, **kwargs):\n        return super().{0}(*args, **kwargs)\n"
    source = "class Logging(Base):\n" + "".join(override.format(name) for name in methods if hasattr(cls, name))
    definition: Any = ast.parse(source).body[0]
    return _built(definition, cls.__module__, Base=cls)


def rebuilt(cls: type) -> type:
    """The whole class again, in a module of its own, beneath a subclass that has another name."""
    copy = _built(_definition(cls), cls.__module__)
    return type(f"Rebuilt{cls.__name__}", (copy,), {"__module__": copy.__module__})
