"""One fault's fixes in this process: all of them in force, or none."""

import functools
import inspect
from collections.abc import Mapping
from types import ModuleType

from ._binding import Binding, TargetMoved
from ._fault import EachClass, Fault, Wrap, matches
from ._report import FaultStatus


class Patch:
    def __init__(self, fault: Fault, versions: Mapping[str, str | None], strict: bool) -> None:
        self.fault, self.strict = fault, strict
        self.fixes = [fix for fix in fault.fixes if matches(fix.only_on or {}, versions)]
        self.waiting = list(self.fixes)
        self.bindings: list[Binding] = []
        self.failure: str | None = None

    def bind_module(self, module: ModuleType) -> None:
        for fix in [fix for fix in self.waiting if fix.module == module.__name__]:
            *path, name = fix.target.partition(":")[2].split(".")
            try:
                owner = functools.reduce(getattr, path, module)
                getattr(owner, name)
            except AttributeError:
                raise TargetMoved(f"{fix.target} is gone") from None
            if isinstance(fix, Wrap):
                self.bindings.append(Binding(owner, name, fix))
            self.waiting.remove(fix)

    def bind_class(self, cls: type) -> None:
        for fix in self.fixes:
            if not isinstance(fix, EachClass) or not (fix.inherited or inspect.isfunction(vars(cls).get(fix.method))):
                continue
            if fix.where(cls) and not any(bound.owner is cls and bound.fix is fix for bound in self.bindings):
                self.bindings.append(Binding(cls, fix.method, fix))

    def rebind_displaced(self) -> None:
        for index, binding in enumerate(self.bindings):
            if not binding.is_live:
                binding.remove()
                self.bindings[index] = Binding(binding.owner, binding.name, binding.fix)

    def remove(self) -> None:
        for binding in reversed(self.bindings):
            binding.remove()
        self.bindings, self.fixes, self.waiting = [], [], []

    def fail(self, reason: str) -> None:
        self.failure = reason
        self.remove()

    def status(self) -> FaultStatus:
        if self.failure:
            return FaultStatus(self.fault.id, "failed", self.failure)
        if displaced := sorted({binding.label for binding in self.bindings if not binding.is_live}):
            reason = f"another library replaced {', '.join(displaced)}; call vlfix.apply() again after it"
            return FaultStatus(self.fault.id, "displaced", reason)
        if len(self.waiting) == len(self.fixes):
            modules = ", ".join(sorted({fix.module for fix in self.waiting}))
            return FaultStatus(self.fault.id, "pending", f"binds on import of {modules}")
        return FaultStatus(self.fault.id, "applied", self.fault.remedy)
