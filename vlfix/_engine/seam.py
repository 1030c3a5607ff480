"""The one wrapper on an upstream function, through which all the fixes on that function run."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ClassMethodDescriptorType, FunctionType, ModuleType
from typing import Any

from vlfix._engine.aliases import replace_aliases
from vlfix._engine.call import Call, Parameters
from vlfix._engine.records import DECLINED, PHASES, EachClass, Fix, Wrap
from vlfix._engine.wrappers import beneath_opaque_wrappers, plain_function, reachable

_ABSENT = object()


class TargetMoved(Exception):
    """The target is gone, or no longer has the shape that the fix was written for."""


def _in_python(attribute: object) -> Any:
    """Wraps a class method that is written in C, and so has no signature. In newer torch, `Function.apply` is one."""
    if not isinstance(attribute, ClassMethodDescriptorType):
        return attribute

    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return attribute.__get__(None, cls)(*args, **kwargs)

    return classmethod(method)


def _own_seam(function: object) -> "Seam | None":
    """Returns the seam whose wrapper this function is."""
    # `functools.wraps` copies the attribute to another library's wrapper, which is no seam of ours.
    seam = vars(function).get("__vlfix__") if isinstance(function, FunctionType) else None
    return seam if seam is not None and seam.wrapper is function else None


def seam_at(owner: object, name: str) -> "Seam | None":
    """Returns the seam that this attribute leads to now, through whatever has wrapped it since."""
    if (outermost := _own_seam(vars(owner).get(name))) and outermost.owner is owner and outermost.name == name:
        return outermost
    seams = filter(None, map(_own_seam, reachable(vars(owner).get(name), owner)))
    return next((seam for seam in seams if seam.owner is owner and seam.name == name), None)


class _Steps:
    """The functions of each phase, in order. Fixes of several faults may share one, which then runs once."""

    def __init__(self, fixes: Sequence[Fix]) -> None:
        ordered = sorted(fixes, key=lambda fix: fix.place)  # stable, so one module's fixes keep their own order
        self.check, self.prepare, self.split, self.around, self.replace, self.after = (
            tuple(dict.fromkeys(filter(None, (getattr(fix, phase) for fix in ordered)))) for phase in PHASES
        )
        self.inward = self.around + ((self._answer,) if self.replace or self.after else ())

    def _answer(self, call: Call) -> object:
        result = DECLINED
        for replace in self.replace:
            if result is DECLINED:
                result = replace(call)
        if result is DECLINED:
            result = call.run()
        for after in self.after:
            result = after(call, result)
        return result


class _UnwrapStop:
    """Stands in a `forward`'s chain of `__wrapped__`, and still runs the fixes.

    accelerate's `unwrap_model` follows that chain until it meets the bound method that it wrapped, and installs what
    it has reached. A function never equals a method, so it would step past the seam. `inspect` goes on to the source.
    """

    def __init__(self, wrapper: Any, beneath: Any) -> None:
        functools.update_wrapper(self, beneath, updated=())
        self._wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or inspect.ismethod(other)

    __hash__ = object.__hash__


def _share_torch(fix: Fix) -> None:
    """Adds `torch` to the globals of the functions that a call passes through."""
    # When torch 2.6 compiles a frame that passes a model's output on, it expects a global named `torch` there.
    if torch := sys.modules.get("torch"):
        for function in filter(None, (_share_torch, Call.run, fix.around, fix.after)):
            getattr(function, "__globals__", {}).setdefault("torch", torch)


class Seam:
    def __init__(self, owner: Any, name: str, signature_of: str | None) -> None:
        self.owner, self.name = owner, name
        self.label = f"{owner.__name__}.{name}"
        self.fixes: list[Fix] = []
        self.steps = _Steps([])
        self._displaced_attribute = vars(owner).get(name, _ABSENT)
        found = _in_python(inspect.getattr_static(owner, name, None))
        self.original: Callable[..., Any] = plain_function(found)
        if not callable(self.original):
            raise TargetMoved(f"{self.label} is gone")
        sibling = inspect.getattr_static(owner, signature_of, None) if signature_of else None
        self.parameters = Parameters(sibling or beneath_opaque_wrappers(self.original, owner, name))
        self.wrapper = self._wrap(inspect.signature(self.original))
        is_descriptor = isinstance(found, (classmethod, staticmethod))
        setattr(owner, name, type(found)(self.wrapper) if is_descriptor else self.wrapper)
        if isinstance(owner, ModuleType):
            replace_aliases(self.original, self.wrapper)

    def _wrap(self, signature: inspect.Signature) -> Any:
        """Builds the wrapper as a plain function, since torch.compile and accelerate step past wrapt's proxies."""
        original, parameters = self.original, self.parameters

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            steps = self.steps
            call = Call(original, parameters, args, kwargs, steps.inward, self)
            for check in steps.check:
                check(call)
            for prepare in steps.prepare:
                prepare(call)
            for split in steps.split:
                if (result := split(call)) is not DECLINED:
                    return result
            if steps.inward:
                return call.run()
            return original(*call.args, **call.kwargs)

        # torch.compile counts recompilations by code object, so no two wrappers share one.
        wrapper.__code__ = wrapper.__code__.replace(co_name=f"vlfix_{self.name}")
        wrapped: Any = functools.wraps(original)(wrapper)
        # One step down still leaves a decorator behind: `generate.__wrapped__` is how people get gradients.
        beneath = getattr(original, "__wrapped__", original)
        wrapped.__wrapped__ = _UnwrapStop(wrapped, beneath) if self.name == "forward" else beneath
        if beneath is original:  # `getfullargspec` follows no `__wrapped__`
            wrapped.__signature__ = signature
        wrapped.__vlfix__ = self
        return wrapped

    def __deepcopy__(self, _: object) -> "Seam":
        return self

    def add(self, fix: Fix) -> None:
        _share_torch(fix)
        self.fixes.append(fix)
        self.steps = _Steps(self.fixes)

    def discard(self, fix: Fix) -> None:
        """Removes a fix, and with the last one the wrapper. One beneath another library's stays, inert."""
        self.fixes.remove(fix)
        self.steps = _Steps(self.fixes)
        if self.fixes or plain_function(vars(self.owner).get(self.name)) is not self.wrapper:
            return
        if self._displaced_attribute is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self._displaced_attribute)
        if isinstance(self.owner, ModuleType):
            replace_aliases(self.wrapper, self.original)


def bind(owner: object, name: str, fix: Wrap | EachClass) -> Seam:
    seam = seam_at(owner, name) or Seam(owner, name, fix.signature_of)
    seam.add(fix)
    if missing := [needed for needed in fix.needs if needed not in seam.parameters.names]:
        seam.discard(fix)
        raise TargetMoved(f"{seam.label} no longer takes {', '.join(missing)}")
    return seam
