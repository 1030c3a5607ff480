"""One fault's fixes in this process."""

import copy
import functools
import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from vlfix._engine import asides
from vlfix._engine.records import EachClass, Fault, Fix, Wrap
from vlfix._engine.releases import matches
from vlfix._engine.report import FaultStatus, State
from vlfix._engine.seam import Seam, TargetMoved, bind, seam_at


def _resolve(target: str) -> tuple[Any, str]:
    """The owner and the attribute's name, as the module has them now."""
    module, _, qualified = target.partition(":")
    *path, name = qualified.split(".")
    try:
        owner = functools.reduce(getattr, path, sys.modules[module])
        getattr(owner, name)
    except (AttributeError, KeyError):
        raise TargetMoved(f"{target} is gone") from None
    return owner, name


def base_of(fix: EachClass) -> type:
    return getattr(*_resolve(fix.target))


class Patch:
    def __init__(self, fault: Fault, versions: Mapping[str, str | None], strict: bool) -> None:
        self.fault, self.strict = fault, strict
        chosen = [fix for fix in fault.fixes if matches(fix.only_on, versions)]
        targets = [target for fix in chosen for target in fix.targets() if matches(target.only_on, versions)]
        targets = [target for target in targets if not fault.trainers or target.trainer in (None, *fault.trainers)]
        self.fixes = list(map(copy.copy, targets))  # faults share some, and each must be able to leave alone
        self.waiting = list(self.fixes)
        self.expected = [
            (f"transformers.models.{family}.modeling_{family}", name, fix)
            for fix in self.fixes
            if isinstance(fix, EachClass)
            for text, releases in fix.expects.items()
            if matches({"transformers": releases}, versions)
            for family, name in [text.split(".")]
        ]
        self.bound: list[tuple[Wrap | EachClass, Seam]] = []
        self.bases: dict[EachClass, type] = {}
        self.failure: str | None = None

    def bind(self, fix: Wrap | EachClass) -> None:
        """Bind it to its target as that is now. Classes come afterwards, through `bind_class`."""
        if isinstance(fix, EachClass):
            self.bases[fix] = base_of(fix)
        else:
            self._bind_once(*_resolve(fix.target), fix)
        self.waiting = [other for other in self.waiting if other is not fix]

    def bind_class(self, base: type, cls: type) -> None:
        for fix, own_base in self.bases.items():
            if own_base is base and (fix.inherited or inspect.isfunction(vars(cls).get(fix.method))) and fix.where(cls):
                self._bind_once(cls, fix.method, fix)

    def _bind_once(self, owner: Any, name: str, fix: Wrap | EachClass) -> None:
        if not _is_in_force(owner, name, fix):
            self.bound.append((fix, bind(owner, name, fix)))

    def check_expected(self, module: ModuleType) -> None:
        """A miss leaves the other classes patched: their users would gain nothing from losing the fix."""
        for _, name, fix in [
            entry for entry in self.expected if entry[0] == module.__name__ and entry[2] in self.bases
        ]:
            if not any(own is fix and seam.owner is vars(module).get(name) for own, seam in self.bound):
                self.failure = f"{name}.{fix.method} is gone, or no longer looks as the fix expects"

    def displaced(self) -> dict[Wrap | EachClass, list[str]]:
        """The fixes that calls no longer reach, after another library's patch or a reload, with their targets."""
        found: dict[Wrap | EachClass, list[str]] = {}
        for fix in [fix for fix in self.fixes if fix not in self.waiting and fix.module in sys.modules]:
            try:
                owner, name = _resolve(fix.target)
                if isinstance(fix, Wrap):
                    labels = [] if _is_in_force(owner, name, fix) else [f"{owner.__name__}.{name}"]
                elif getattr(owner, name) is not self.bases[fix]:
                    labels = [name]
                else:
                    seams = [seam for own, seam in self.bound if own is fix]
                    labels = [seam.label for seam in seams if not _is_in_force(seam.owner, seam.name, fix)]
            except TargetMoved:
                labels = [fix.target]
            found |= {fix: labels} if labels else {}
        return found

    def rebind_displaced(self) -> None:
        for fix in self.displaced():
            for seam in [seam for own, seam in self.bound if own is fix]:
                if not _is_in_force(seam.owner, seam.name, fix):
                    seam.discard(fix)
                    self.bound.remove((fix, seam))
                    self._bind_once(seam.owner, seam.name, fix)
            self.bind(fix)

    def remove(self, trainer: str | None = None) -> None:
        """All the fixes, or those of one trainer while others are left."""
        is_partial = trainer and any(fix.trainer not in (None, trainer) for fix in self.fixes)
        self.fixes = [fix for fix in self.fixes if is_partial and fix.trainer != trainer]
        for fix, seam in [pair for pair in reversed(self.bound) if pair[0] not in self.fixes]:
            seam.discard(fix)
            self.bound.remove((fix, seam))
        self.waiting = [fix for fix in self.waiting if fix in self.fixes]
        self.bases = {fix: base for fix, base in self.bases.items() if fix in self.fixes}

    def trainers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(fix.trainer for fix in self.fixes if fix.trainer))

    def status(self) -> FaultStatus:
        return FaultStatus(self.fault.id, *self._state(), self.trainers())

    def _state(self) -> tuple[State, str]:
        if self.failure:
            return "failed", self.failure
        if labels := sorted({label for labels in self.displaced().values() for label in labels}):
            reason = f"another library or a reload replaced {', '.join(labels)}; call vlfix.apply() again after it"
            return "displaced", reason
        telling = [fix for fix in self.fixes if fix.trainer] or self.fixes
        if all(fix in self.waiting for fix in telling):
            modules = ", ".join(sorted({fix.module for fix in telling}))
            return "pending", f"binds on import of {modules}"
        if reasons := asides.reasons.get(self.fault.id):
            return "applied", f"It stands aside: {'; '.join(reasons)}."
        return "applied", self.fault.remedy


def _is_in_force(owner: Any, name: str, fix: Fix) -> bool:
    seam = seam_at(owner, name)
    return seam is not None and fix in seam.fixes
