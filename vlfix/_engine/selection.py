"""Decides which faults to patch, and binds each when its module is there."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType

from vlfix import _settings
from vlfix._engine import activity, disabled, registry, stack
from vlfix._engine.aliases import reading_each_module_once
from vlfix._engine.classes import ClassWatcher
from vlfix._engine.imports import when_imported
from vlfix._engine.messages import PatchError, announce, warn
from vlfix._engine.patch import Failure, Patch
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._engine.releases import matches
from vlfix._engine.report import FaultStatus, Report, in_force, summarise
from vlfix._engine.seam import TargetMoved


class _State:
    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}
        self.skipped: dict[str, str] = {}
        self.watchers: dict[type, ClassWatcher] = {}
        self.failed_in: dict[str, set[Patch]] = {}
        """By module, so that a strict failure also stops a second try at its import."""
        self.told: tuple[str, list[str]] | None = None
        self.in_use: set[str] = set()
        self.warned_of: set[str] = set()


_MOST_NAMED = 12
_lock = threading.RLock()
_state = _State()


def apply(
    only: Iterable[str] | None = None,
    skip: Iterable[str] | None = None,
    strict: bool = False,
    verification: Fault | None = None,
    speedups: bool = False,
    bookkeeping: Iterable[Fault] = (),
) -> Report:
    valid = [fault.id for fault in registry.faults()]
    named = None if only is None else registry.checked_ids(only, "only")
    skipped = dict.fromkeys(registry.checked_ids(skip or (), "skip"), "named in skip")
    skipped |= dict.fromkeys(_settings.skipped_ids(valid), "named in VLFIX_SKIP")
    if _settings.is_switched_off():
        with _lock:
            _state.skipped.update(dict.fromkeys(valid, "VLFIX=0 is set"))
        return status()
    versions = stack.detect()
    with _lock:
        _select(named, skipped, versions, strict, speedups)
        if verification:
            _select_verification(verification, versions, strict)
        for record in bookkeeping:
            if record.id not in _state.patches and _is_supported(record, versions):
                _state.patches[record.id] = Patch(record, versions, False, _state.in_use)
        modules = sorted({fix.module for patch in _state.patches.values() for fix in patch.waiting})
        modules += expected_modules()
    # Outside the lock: this may wait for another thread's import, whose hook needs the lock.
    with reading_each_module_once():
        for module in modules:
            when_imported(module, _bind_module)
    with _lock:
        report = status()
        summary = summarise(report, [fault.id for fault in registry.faults() if fault.kind == "speed-up"])
        is_news = _state.told != (summary, in_force(report))
        _state.told = summary, in_force(report)
        _warn_of_newer_releases(versions)
        _report_failures()
    if is_news:
        announce(summary)
    return report


def status() -> Report:
    """Returns the versions found, and each fault's state as it is at this moment."""
    # Looking for transformers sets off an armed `vlfix.auto`, so the report shows what that will patch.
    versions = stack.detect()
    with _lock:
        faults = tuple(_status_of(fault, versions) for fault in registry.faults())
    return Report(versions, faults, stack.untested(versions))


def patched_faults() -> list[Fault]:
    return [patch.fault for patch in all_patches() if patch.fixes]


def all_patches() -> list[Patch]:
    with _lock:
        return list(_state.patches.values())


def look_again_at(classes: Iterable[type]) -> None:
    """Binds the layers that another library has put into these models' files since they were imported."""
    with _lock:
        for cls in classes:
            for watcher in [watcher for base, watcher in _state.watchers.items() if issubclass(cls, base)]:
                watcher.look_again_at(cls)


def follow_copy(original: type, cls: type, name: str) -> None:
    with _lock:
        for patch in [patch for patch in _state.patches.values() if patch.fault.follows_copies]:
            patch.bind_copy(original, cls, name)


def rebind_displaced() -> None:
    """Binds again the fixes that another library or a reload has displaced since `apply()`."""
    with _lock:
        healthy = [patch for patch in _state.patches.values() if not patch.failure_for_any_run]
        displaced = [patch for patch in _state.patches.values() if patch.displaced()]
        for patch in displaced:
            with _failures_recorded(patch):
                patch.rebind_displaced()
        _watch({base for patch in displaced for base in patch.bases.values()} - _state.watchers.keys())
        _report_failures(healthy)


def begin_training(trainer: str, features: Iterable[str]) -> list[tuple[Fault, Failure]]:
    """Notes that this trainer runs with these features, and returns the failures that concern such a run.

    Under `strict` it raises them instead.
    """
    run = {None, trainer, *features}
    with _lock:
        _state.in_use |= {trainer, *features}
        lost = [
            (patch, failure)
            for patch in _state.patches.values()
            if trainer in (patch.fault.trainers or run)
            for failure in patch.failures
            if {failure.trainer, failure.feature, patch.fault.feature} <= run
        ]
    _refuse([(patch.fault.id, failure.reason) for patch, failure in lost if patch.strict])
    return [(patch.fault, failure) for patch, failure in lost]


def expected_modules() -> list[str]:
    """Returns the modules of the classes that the selectors must pick. Importing one checks them."""
    return sorted({entry[0] for patch in all_patches() for entry in patch.expected})


def undo() -> None:
    global _state
    with _lock, reading_each_module_once():
        for patch in reversed(_state.patches.values()):
            patch.remove()
        for watcher in _state.watchers.values():
            watcher.close()
        _state = _State()
        disabled.reasons.clear()
        activity.forget()


def _select(
    named: set[str] | None, skipped: dict[str, str], versions: dict[str, str | None], strict: bool, speedups: bool
) -> None:
    for fault_id in named or ():
        _state.skipped.pop(fault_id, None)
    _state.skipped.update(skipped)
    lacks_module = functools.cache(stack.lacks_module)  # hundreds of fixes share a few modules
    for fault in registry.faults():
        if fault.id in _state.skipped:
            if patch := _state.patches.pop(fault.id, None):
                patch.remove()
        elif named is not None and fault.id not in named:
            continue
        elif patch := _state.patches.get(fault.id):
            patch.strict |= strict
            with _failures_recorded(patch):
                patch.rebind_displaced()
        elif (fault.kind == "speed-up" and named is None and not speedups) or _held_back_on(fault, versions):
            continue
        elif problem := _version_problem(fault, versions, asked_for=named is not None):
            _state.patches[fault.id] = patch = Patch(fault, {}, strict, _state.in_use)
            patch.fail(TargetMoved(problem), None)
        elif matches(fault.affects, versions):
            _state.patches[fault.id] = patch = Patch(fault, versions, strict, _state.in_use)
            for fix in patch.fixes:
                with _failures_recorded(patch, fix):
                    if fix in patch.fixes and lacks_module(fix.module):
                        raise TargetMoved(f"{fix.module} is gone")
    _watch({base for patch in _state.patches.values() for base in patch.bases.values()} - _state.watchers.keys())


def _held_back_on(fault: Fault, versions: dict[str, str | None]) -> list[str]:
    return stack.newer_than_tested(versions) if fault.reorders_rows else []


def _is_supported(record: Fault, versions: dict[str, str | None]) -> bool:
    return not _version_problem(record, versions, asked_for=True) and matches(record.affects, versions)


def _select_verification(record: Fault, versions: dict[str, str | None], strict: bool) -> None:
    if earlier := _state.patches.pop(record.id, None):
        earlier.remove()
    if _is_supported(record, versions):
        _state.patches[record.id] = Patch(record, versions, strict, _state.in_use)
    else:
        warn("nothing will be verified: that needs transformers 4.45 or later.")


def _version_problem(fault: Fault, versions: dict[str, str | None], asked_for: bool) -> str | None:
    for package in fault.affects:
        version = versions.get(package)
        # Plenty of users train without TRL, and nothing is wrong unless they ask for one of its fixes.
        if version is None and (package == "transformers" or asked_for):
            return f"{package} is not installed; run `pip install {package}`"
        if version is not None and not stack.is_parsable(version):
            return f"the version of {package}, {version!r}, cannot be parsed; install a release or a git checkout"
    return None


def _status_of(fault: Fault, versions: dict[str, str | None]) -> FaultStatus:
    if patch := _state.patches.get(fault.id):
        return patch.status()
    if fault.id in _state.skipped:
        return FaultStatus(fault.id, "skipped", _state.skipped[fault.id])
    if problem := _version_problem(fault, versions, asked_for=False):
        return FaultStatus(fault.id, "failed", problem)
    for package, releases in fault.affects.items():
        if not matches({package: releases}, versions):
            found = f"{versions[package]} is outside {releases}" if versions.get(package) else "is not installed"
            return FaultStatus(fault.id, "not needed", f"{package} {found}")
    if newer := _held_back_on(fault, versions):
        return FaultStatus(fault.id, "skipped", f"it reorders rows, which is not proved on {' and '.join(newer)}")
    if fault.kind == "speed-up":
        return FaultStatus(fault.id, "skipped", "speed-ups are off; pass speedups=True, or set VLFIX_SPEEDUPS=1")
    return FaultStatus(fault.id, "skipped", "no call to apply() has asked for it")


def _warn_of_newer_releases(versions: dict[str, str | None]) -> None:
    newer = " and ".join(stack.newer_than_tested(versions))
    if newer and newer not in _state.warned_of:
        _state.warned_of.add(newer)
        warn(
            f"this vlfix has not been tested on a release as new as {newer}, which may have faults that it does not "
            "know. Upgrade vlfix, or check your run with vlfix.verify(trainer). Speed-ups that reorder rows stay off."
        )


@contextlib.contextmanager
def _failures_recorded(patch: Patch, fix: Wrap | EachClass | None = None) -> Iterator[None]:
    """Records an exception as a failure. It would otherwise surface in someone else's import, as a missing model."""
    try:
        yield
    except Exception as error:
        patch.fail(error, fix)


def _warn_of_failures() -> None:
    """Warns once for each cause, however many faults it has reached."""
    ids_by_reason: dict[str, list[str]] = {}
    for patch in _state.patches.values():
        for failure in patch.failures:
            if failure.reason not in _state.warned_of and not (patch.strict and patch.failure_for_any_run):
                ids_by_reason.setdefault(failure.reason, []).append(patch.fault.id)
    _state.warned_of |= {failure.reason for patch in _state.patches.values() for failure in patch.failures}
    has_moved = {failure.reason for patch in _state.patches.values() for failure in patch.failures if failure.moved_in}
    for reason, ids in ids_by_reason.items():
        more = f" and {len(ids) - _MOST_NAMED} more" * (len(ids) > _MOST_NAMED)
        check = " A run that this could harm has its first step verified." if reason in has_moved else ""
        warn(f"{reason}. Not patched: {', '.join(ids[:_MOST_NAMED])}{more}.{check} See vlfix.status().")


def _report_failures(patches: Iterable[Patch] | None = None) -> None:
    """Warns of all new failures, and raises for the strict ones among these patches."""
    if not any(patch.failures for patch in _state.patches.values()):
        return
    _warn_of_failures()
    strict = [patch for patch in (_state.patches.values() if patches is None else patches) if patch.strict]
    _refuse([(patch.fault.id, reason) for patch in strict if (reason := patch.failure_for_any_run)])


def _refuse(failures: list[tuple[str, str]]) -> None:
    ids_by_reason: dict[str, list[str]] = {}
    for fault_id, reason in dict.fromkeys(failures):
        ids_by_reason.setdefault(reason, []).append(fault_id)
    if ids_by_reason:
        causes = "; ".join(f"{', '.join(ids)}: {reason}" for reason, ids in ids_by_reason.items())
        raise PatchError(f"vlfix could not patch {causes}. To go on without these fixes, name them in `skip`.")


def _watch(bases: Iterable[type]) -> None:
    for base in bases:
        if base not in _state.watchers:
            _state.watchers[base] = ClassWatcher(base, _bind_class)
        _state.watchers[base].replay()


def _bind_module(module: ModuleType) -> None:
    with _lock:
        earlier = {patch: patch.failure_for_any_run for patch in _state.patches.values()}
        bases = set()
        for patch in earlier:
            for fix in patch.waiting:
                if fix.module == module.__name__ and fix in patch.fixes:
                    with _failures_recorded(patch, fix):
                        patch.bind(fix)
                        bases |= {patch.bases[fix]} if isinstance(fix, EachClass) else set()
        _watch(bases)
        for patch in [patch for patch in earlier if not patch.failure]:
            patch.check_expected(module)
        newly_failed = [patch for patch, before in earlier.items() if patch.failure_for_any_run != before]
        _state.failed_in.setdefault(module.__name__, set()).update(newly_failed)
        _report_failures([patch for patch in earlier if patch in _state.failed_in[module.__name__]])


def _bind_class(base: type, cls: type) -> None:
    with _lock:
        patches = [patch for patch in _state.patches.values() if patch.bases]
        healthy = [patch for patch in patches if not patch.failure_for_any_run]
        for patch in patches:
            with _failures_recorded(patch):
                patch.bind_class(base, cls)
        _report_failures(healthy)
