"""One fault's fixes in this process."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from vlfix._engine import activity, disabled
from vlfix._engine.records import EachClass, Fault, Fix, Wrap
from vlfix._engine.releases import is_surely_within, matches
from vlfix._engine.report import FaultStatus, State
from vlfix._engine.seam import Seam, TargetMoved, bind, seam_at
from vlfix._engine.wrappers import attributes_set, beneath_opaque_wrappers, home_of, names_in, stock_function


@dataclass(frozen=True)
class Failure:
    """Why some of a fault's fixes are not bound, and which runs lose them."""

    reason: str
    trainer: str | None = None
    feature: str | None = None
    moved_in: str | None = None
    """The package whose own code has changed. It is None where another library has replaced the target."""
    module: str = ""
    """That of the target, or of the class that a selector has missed."""


def _resolve(target: str) -> tuple[Any, str]:
    """Returns the owner and the attribute's name, as the module has them now."""
    module, _, qualified = target.partition(":")
    names, found = qualified.split("."), [sys.modules.get(module)]
    for name in names:
        try:
            found.append(getattr(found[-1], name))
        except AttributeError:
            raise TargetMoved(f"{module}:{'.'.join(names[: len(found)])} is gone") from None
    return found[-2], names[-1]


def _package_that_moved(fix: Wrap | EachClass) -> str | None:
    module, _, qualified = fix.target.partition(":")
    package, found = module.partition(".")[0], sys.modules.get(module)
    for name in qualified.split("."):
        found = getattr(found, name, None)
        home = found.__module__ if isinstance(found, type) else package if found is None else home_of(found)
        if home.partition(".")[0] != package:
            return None
    return package


def base_of(fix: EachClass) -> type:
    return getattr(*_resolve(fix.target))


class Patch:
    def __init__(self, fault: Fault, versions: Mapping[str, str | None], strict: bool, in_use: set[str]) -> None:
        self.fault, self.versions, self.strict = fault, versions, strict
        self._in_use = in_use
        """The trainers and features that have begun to train in this process."""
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
        self.failures: list[Failure] = []
        self._main_trainer = self.trainers()[:1]

    @property
    def failure(self) -> str | None:
        """Why the fault is not patched for the trainers in use, or for its main one before any has trained."""
        for each in self.failures:
            if not self.fixes or {each.trainer, each.feature} <= {None, *(self._in_use or self._main_trainer)}:
                return each.reason
        return None

    @property
    def failure_for_any_run(self) -> str | None:
        """Why the fault is not patched, whichever trainer is used. What TRL has moved is judged as a run begins."""
        return next((f.reason for f in self.failures if not f.trainer and not f.module.startswith("trl.")), None)

    def fail(self, error: Exception, fix: Wrap | EachClass | None) -> None:
        """Records the error, and removes the fixes that depend on this one. Without a fix, it removes all."""
        has_moved = isinstance(error, TargetMoved)
        reason = str(error) if has_moved else f"{type(error).__name__}: {error}"
        failure = Failure(reason)
        if fix is not None:
            failure = Failure(
                reason, fix.trainer, fix.feature, _package_that_moved(fix) if has_moved else None, fix.module
            )
        self.failures.append(failure)
        self.remove(failure.trainer, failure.feature)

    def bind(self, fix: Wrap | EachClass) -> None:
        """Binds a fix to its target as that is now. Classes come afterwards, through `bind_class`."""
        if isinstance(fix, EachClass):
            self.bases[fix] = base_of(fix)
        else:
            owner, name = _resolve(fix.target)
            self._check_attributes(owner, fix)
            self._bind_once(owner, name, fix)
        self.waiting = [other for other in self.waiting if other is not fix]

    def _check_attributes(self, owner: type, fix: Wrap) -> None:
        """Raises if an attribute has been renamed. A `getattr` with a default would turn the fix off in silence."""
        present = attributes_set(owner) if fix.attributes and owner.__module__ == fix.module else None
        for name, ranges in fix.attributes.items():
            is_due = all(is_surely_within(str(self.versions[package]), text) for package, text in ranges.items())
            method, _, word = name.rpartition(":")
            if is_due and present and (method or word) not in present:  # worded as for a method, so one warning
                raise TargetMoved(f"{fix.module}:{owner.__name__}.{method or word} is gone")
            if is_due and present and method:
                function = stock_function(beneath_opaque_wrappers(getattr(owner, method), owner, method))
                if home_of(function) == fix.module and word not in names_in(function):
                    raise TargetMoved(f"{owner.__name__}.{method} no longer uses {word}")

    def bind_class(self, base: type, cls: type) -> None:
        for fix, fix_base in self.bases.items():
            if fix_base is base and (fix.inherited or inspect.isfunction(vars(cls).get(fix.method))) and fix.where(cls):
                self._bind_once(cls, fix.method, fix)

    def bind_copy(self, original: type, cls: type, name: str) -> None:
        """Binds the fixes on a method to a subclass's copy of it too."""
        for fix, seam in list(self.bound):
            if seam.owner is original and seam.name == name and isinstance(fix, Wrap):
                with contextlib.suppress(TargetMoved):  # the copy lacks a parameter, and so goes round this fix
                    self._bind_once(cls, name, fix)

    def _bind_once(self, owner: object, name: str, fix: Wrap | EachClass) -> None:
        if not _is_in_force(owner, name, fix):
            self.bound.append((fix, bind(owner, name, fix)))

    def check_expected(self, module: ModuleType) -> None:
        """Records a failure for each expected class of this module that no selector picked."""
        # A miss leaves the other classes patched: their users would gain nothing from losing the fix.
        for _, name, fix in [
            entry for entry in self.expected if entry[0] == module.__name__ and entry[2] in self.bases
        ]:
            if not any(bound is fix and seam.owner is vars(module).get(name) for bound, seam in self.bound):
                reason = f"{name}.{fix.method} is gone, or no longer looks as the fix expects"
                self.failures.append(Failure(reason, moved_in="transformers", module=module.__name__))

    def displaced(self) -> dict[Wrap | EachClass, list[str]]:
        """Returns the fixes that another library's patch or a reload has cut off, with their targets."""
        found: dict[Wrap | EachClass, list[str]] = {}
        for fix in [fix for fix in self.fixes if fix not in self.waiting and fix.module in sys.modules]:
            try:
                owner, name = _resolve(fix.target)
                if isinstance(fix, Wrap):
                    labels = [] if _is_in_force(owner, name, fix) else [f"{owner.__name__}.{name}"]
                elif getattr(owner, name) is not self.bases[fix]:
                    labels = [name]
                else:
                    seams = [seam for bound, seam in self.bound if bound is fix]
                    labels = [seam.label for seam in seams if not _is_in_force(seam.owner, seam.name, fix)]
            except TargetMoved:
                labels = [fix.target]
            found |= {fix: labels} if labels else {}
        return found

    def rebind_displaced(self) -> None:
        for fix in self.displaced():
            for seam in [seam for bound, seam in self.bound if bound is fix]:
                if not _is_in_force(seam.owner, seam.name, fix):
                    seam.discard(fix)
                    self.bound.remove((fix, seam))
                    self._bind_once(seam.owner, seam.name, fix)
            self.bind(fix)

    def remove(self, trainer: str | None = None, feature: str | None = None) -> None:
        """Unbinds one trainer's fixes for a feature, or that trainer's fixes while others are left, or else all."""
        is_partial = feature or (trainer and any(fix.trainer not in (None, trainer) for fix in self.fixes))
        self.fixes = [
            fix for fix in self.fixes if is_partial and (fix.trainer != trainer or feature not in (None, fix.feature))
        ]
        for fix, seam in [pair for pair in reversed(self.bound) if pair[0] not in self.fixes]:
            seam.discard(fix)
            self.bound.remove((fix, seam))
        self.waiting = [fix for fix in self.waiting if fix in self.fixes]
        self.bases = {fix: base for fix, base in self.bases.items() if fix in self.fixes}

    def trainers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(fix.trainer for fix in self.fixes if fix.trainer))

    def status(self) -> FaultStatus:
        return FaultStatus(self.fault.id, *self._state(), self.trainers(), activity.count_of(self.fault.id))

    def _state(self) -> tuple[State, str]:
        if self.failure:
            return "failed", self.failure
        if labels := sorted({label for labels in self.displaced().values() for label in labels}):
            reason = f"another library or a reload replaced {', '.join(labels)}; call vlfix.apply() again after it"
            return "displaced", reason
        telling = [fix for fix in self.fixes if fix.trainer] or self.fixes
        if not any(fix in telling for fix, _ in self.bound):
            modules = ", ".join(sorted({fix.module for fix in telling if fix in self.waiting}))
            return "pending", f"binds on import of {modules or 'a model that has this fault'}"
        if reasons := disabled.reasons.get(self.fault.id):
            return "applied", f"It is disabled for some calls: {'; '.join(reasons)}."
        lost = [f"Not in {' with '.join(filter(None, (f.trainer, f.feature)))}: {f.reason}." for f in self.failures]
        return "applied", " ".join([self.fault.remedy, *lost])


def _is_in_force(owner: object, name: str, fix: Fix) -> bool:
    seam = seam_at(owner, name)
    return seam is not None and fix in seam.fixes
