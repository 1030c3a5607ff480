"""Puts a fix on one attribute, tells whether it is still there, and takes it off."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import ClassMethodDescriptorType, FunctionType, ModuleType
from typing import Any

from ._call import Call, Parameters
from ._fault import Fix

_ABSENT = object()
# These lie beneath transformers and TRL, so they hold no alias of theirs. They are most of what a sweep would read.
_FOUNDATIONS = {"torch", "torchvision", "triton", "numpy", "scipy", "sympy", "mpmath", "pandas", "pyarrow", "networkx"}
_binding_of: "weakref.WeakKeyDictionary[FunctionType, weakref.ref[Binding]]" = weakref.WeakKeyDictionary()


class TargetMoved(Exception):
    """The target is gone, or no longer has the shape that the fix was written for."""


def _function(attribute: Any) -> Any:
    return attribute.__func__ if isinstance(attribute, (classmethod, staticmethod)) else attribute


def _in_python(attribute: Any) -> Any:
    """A class method written in C has no signature to read. In newer torch, `Function.apply` is one."""
    if not isinstance(attribute, ClassMethodDescriptorType):
        return attribute

    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return attribute.__get__(None, cls)(*args, **kwargs)

    return classmethod(method)


def _binding_at(attribute: Any) -> "Binding | None":
    function = _function(attribute)
    reference = _binding_of.get(function) if isinstance(function, FunctionType) else None
    return reference() if reference else None


def stock_function(function: Any) -> Any:
    """The function at the bottom of all wrappers, ours and others'."""
    while True:
        function = inspect.unwrap(_function(function))
        if not (binding := _binding_at(function)):
            return function
        function = binding.original


def _replace_aliases(old: Any, new: Any) -> None:
    """`from x import f` and module-level tables keep the function that they saw, so find them by identity."""
    home = str(getattr(old, "__module__", "")).partition(".")[0]
    for name, module in sys.modules.copy().items():  # a list of pairs would set off a full garbage collection
        package = name.partition(".")[0]
        if (package in _FOUNDATIONS and package != home) or not issubclass(type(module), ModuleType):
            continue
        namespaces = [object.__getattribute__(module, "__dict__")]  # never wakes a lazy module
        if package == home:
            namespaces += [value for value in list(namespaces[0].values()) if type(value) is dict]
        for namespace in namespaces:
            if id(old) in map(id, namespace.values()):
                namespace.update({key: new for key, value in namespace.copy().items() if value is old})


def _share_torch(fix: Fix) -> None:
    """When torch 2.6 compiles a frame that passes a model's output on, it expects a global named `torch` there."""
    if torch := sys.modules.get("torch"):
        for function in filter(None, (_share_torch, Call.run, fix.around)):
            getattr(function, "__globals__", {}).setdefault("torch", torch)


class Binding:
    def __init__(self, owner: Any, name: str, fix: Fix) -> None:
        self.owner, self.name, self.fix = owner, name, fix
        self.label = f"{owner.__name__}.{name}"
        self._displaced_attribute = vars(owner).get(name, _ABSENT)
        found = _in_python(inspect.getattr_static(owner, name, None))
        self.original: Callable[..., Any] = _function(found)
        if not callable(self.original):
            raise TargetMoved(f"{self.label} is gone")
        sibling = inspect.getattr_static(owner, fix.signature_of, None) if fix.signature_of else None
        parameters, stock_names = (
            Parameters(sibling or self.original),
            Parameters(stock_function(sibling or found)).names,
        )
        if missing := [needed for needed in fix.needs if needed not in stock_names]:
            raise TargetMoved(f"{self.label} no longer takes {', '.join(missing)}")
        self.active = True
        _share_torch(fix)
        self.wrapper = self._wrap(parameters)
        _binding_of[self.wrapper] = weakref.ref(self)
        is_descriptor = isinstance(found, (classmethod, staticmethod))
        setattr(owner, name, type(found)(self.wrapper) if is_descriptor else self.wrapper)
        if isinstance(owner, ModuleType):
            _replace_aliases(self.original, self.wrapper)

    def _wrap(self, parameters: Parameters) -> Any:
        """A plain function: torch.compile and accelerate's `prepare` both step past wrapt's proxies."""
        original, before, around = self.original, self.fix.before, self.fix.around

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self.active:
                return original(*args, **kwargs)
            call = Call(original, parameters, args, kwargs)
            if before is not None:
                before(call)
            if around is not None:
                return around(call)
            return original(*call.args, **call.kwargs)

        # torch.compile counts recompilations by code object, so no two wrappers share one.
        wrapper.__code__ = wrapper.__code__.replace(co_name=f"vlfix_{self.name}")
        wrapped: Any = functools.wraps(original)(wrapper)
        if self.name == "forward":
            # accelerate's unwrap_model follows `__wrapped__` to its end, which must still run the fix.
            wrapped.__signature__ = inspect.signature(original)
            del wrapped.__wrapped__
        return wrapped

    @property
    def is_live(self) -> bool:
        """Whether the attribute still leads to our wrapper, through whatever has wrapped it since."""
        frontier, seen = [vars(self.owner).get(self.name)], set()
        while frontier:
            function = _function(frontier.pop())
            if function is self.wrapper:
                return True
            if id(function) in seen or not callable(function):
                continue
            seen.add(id(function))
            frontier += [getattr(function, "__wrapped__", None), getattr(function, "func", None)]
            for cell in getattr(function, "__closure__", None) or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    frontier.append(cell.cell_contents)
        return False

    def remove(self) -> None:
        """Switch the fix off, and peel off spent wrappers. One beneath another library's stays, inert."""
        self.active = False
        while (top := _binding_at(vars(self.owner).get(self.name))) and not top.active:
            if top._displaced_attribute is _ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, top._displaced_attribute)
            if isinstance(self.owner, ModuleType):
                _replace_aliases(top.wrapper, top.original)
