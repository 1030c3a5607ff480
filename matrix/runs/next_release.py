"""Releases that vlfix has never seen. Call these in a process of its own, since nothing is put back."""

import ast
import inspect
import sys
from typing import Any

import transformers
import trl
from packaging.version import Version

from vlfix._engine import stack

from .settings import Run


def hide_this_trl() -> None:
    """Leaves vlfix knowing only the releases before the installed one, whose fixes then have no upper bound."""
    real, installed = stack.version_of, Version(str(stack.version_of("trl")))
    major, minor = (installed.major, installed.minor - 1) if installed.minor else (installed.major - 1, 99)
    vars(stack)["version_of"] = lambda package: f"{major}.{minor}.99" if package == "trl" else real(package)
    stack.TESTED["trl"] = stack.TESTED["trl"][0], f"{major}.{minor}.0"
    stack.is_loaded_within.cache_clear()


def rename(cls: Any, old: str) -> None:
    """Renames a method in the class itself, and in each of its methods that calls it."""
    module = sys.modules[cls.__module__]
    definition: Any = next(
        node for node in ast.parse(inspect.getsource(module)).body if getattr(node, "name", 0) == cls.__name__
    )
    changed = []
    for method in [node for node in definition.body if isinstance(node, ast.FunctionDef)]:
        for node in ast.walk(method):
            is_own = getattr(getattr(node, "value", None), "id", "") == "self"
            for field in [field for field in ("name", "attr")[: 1 + is_own] if getattr(node, field, None) == old]:
                setattr(node, field, f"{old}_2")
                changed.append(method)
    if not changed:
        raise LookupError(f"{cls.__name__} has no {old}")
    definition.body, definition.bases, definition.decorator_list = list(dict.fromkeys(changed)), [], []
    names: dict[str, Any] = {}
    exec(compile(ast.Module([definition], []), str(module.__file__), "exec"), vars(module), names)
    for method in definition.body:
        setattr(cls, method.name, function := vars(names[cls.__name__])[method.name])
        code = inspect.unwrap(function).__code__
        for name, cell in zip(code.co_freevars, inspect.unwrap(function).__closure__ or (), strict=True):
            cell.cell_contents = cls if name == "__class__" else cell.cell_contents  # for `super()`
    delattr(cls, old)


def renamed_method(run: Run) -> str:
    return "get_batch_samples" if not run.is_online else "_generate_and_score_completions"


def become(run: Run) -> None:
    if run.release == "hidden":
        hide_this_trl()
    elif run.release == "renamed":
        rename(getattr(trl, f"{run.trainer}Trainer") if run.is_online else transformers.Trainer, renamed_method(run))
