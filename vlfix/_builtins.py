"""Class methods written in C have no signature and cannot be wrapped. In newer torch, `Function.apply` is one."""

import inspect
from types import ClassMethodDescriptorType, ModuleType
from typing import Any


def give_a_python_face(module: ModuleType, target: str) -> None:
    """If the target is such a method, put a Python one before it. That only passes calls on, so it may stay."""
    class_name, _, name = target.partition(":")[2].rpartition(".")
    owner = vars(module).get(class_name)
    built_in = inspect.getattr_static(owner, name, None)
    if not isinstance(built_in, ClassMethodDescriptorType):
        return

    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return built_in.__get__(None, cls)(*args, **kwargs)

    setattr(owner, name, classmethod(method))
