"""Decides which faults to patch, and binds each when its module is there."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType

from vlfix import _settings
from vlfix._engine import asides, registry, stack
from vlfix._engine.classes import ClassWatcher
from vlfix._engine.imports import when_imported
from vlfix._engine.messages import PatchError, announce, warn
from vlfix._engine.patch import Patch
from vlfix._engine.records import EachClass, Fault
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
                _state.patches[record.id] = Patch(record, versions, strict=False)
        modules = sorted({fix.module for patch in _state.patches.values() for fix in patch.waiting})
        modules += sorted({entry[0] for patch in _state.patches.values() for entry in patch.expected})
    # Outside the lock: this may wait for another thread's import, whose hook needs the lock.
    for module in modules:
        when_imported(module, _bind_module)
    with _lock:
        report = status()
        summary = summarise(report, [fault.id for fault in registry.faults() if fault.kind == "speed-up"])
        is_news = _state.told != (summary, in_force(report))
        _state.told = summary, in_force(report)
        _raise_strict_failures()
    if is_news:
        announce(summary)
    return report


def status() -> Report:
    """The versions found, and each fault's state as it is at this moment."""
    # Looking for transformers sets off an armed `vlfix.auto`, so the report shows what that will patch.
    versions = stack.detect()
    with _lock:
        faults = tuple(_status_of(fault, versions) for fault in registry.faults())
    return Report(versions, faults, stack.untested(versions))


def patched_faults() -> list[Fault]:
    with _lock:
        return [patch.fault for patch in _state.patches.values() if patch.fixes]


def rebind_displaced() -> None:
    """Binds again the fixes that another library or a reload has displaced since `apply()`."""
    with _lock:
        healthy = [patch for patch in _state.patches.values() if not patch.failure]
        displaced = [patch for patch in _state.patches.values() if patch.displaced()]
        for patch in displaced:
            with _failures_recorded(patch):
                patch.rebind_displaced()
        _watch({base for patch in displaced for base in patch.bases.values()} - _state.watchers.keys())
        _raise_strict_failures(healthy)


def undo() -> None:
    global _state
    with _lock:
        for patch in reversed(_state.patches.values()):
            patch.remove()
        for watcher in _state.watchers.values():
            watcher.close()
        _state = _State()
        asides.reasons.clear()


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
        elif fault.kind == "speed-up" and named is None and not speedups:
            continue
        elif problem := _version_problem(fault, versions, asked_for=named is not None):
            is_new = all(other.failure != problem for other in _state.patches.values())
            _state.patches[fault.id] = patch = Patch(fault, {}, strict)
            patch.failure = problem
            patch.remove()
            if is_new and not strict:
                warn(f"{problem}. Its faults are not patched.")
        elif matches(fault.affects, versions):
            _state.patches[fault.id] = patch = Patch(fault, versions, strict)
            for fix in patch.fixes:
                with _failures_recorded(patch, fix.trainer):
                    if fix in patch.fixes and lacks_module(fix.module):
                        raise TargetMoved(f"{fix.module} is gone")
    _watch({base for patch in _state.patches.values() for base in patch.bases.values()} - _state.watchers.keys())


def _is_supported(record: Fault, versions: dict[str, str | None]) -> bool:
    return not _version_problem(record, versions, asked_for=True) and matches(record.affects, versions)


def _select_verification(record: Fault, versions: dict[str, str | None], strict: bool) -> None:
    if earlier := _state.patches.pop(record.id, None):
        earlier.remove()
    if _is_supported(record, versions):
        _state.patches[record.id] = Patch(record, versions, strict)
    else:
        warn("nothing will be verified: that needs TRL 0.20 or later.")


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
    if fault.kind == "speed-up":
        return FaultStatus(fault.id, "skipped", "speed-ups are off; pass speedups=True, or set VLFIX_SPEEDUPS=1")
    return FaultStatus(fault.id, "skipped", "no call to apply() has asked for it")


def _report_failure(patch: Patch) -> None:
    if not patch.strict:
        warn(f"{patch.fault.id} is not patched: {patch.failure}. Run `vlfix doctor` to see whether that matters.")


@contextlib.contextmanager
def _failures_recorded(patch: Patch, trainer: str | None = None) -> Iterator[None]:
    """An exception here would surface inside someone else's import, as a missing model."""
    try:
        yield
    except Exception as error:
        patch.failure = str(error) if isinstance(error, TargetMoved) else f"{type(error).__name__}: {error}"
        patch.remove(trainer)
        _report_failure(patch)


def _raise_strict_failures(patches: Iterable[Patch] | None = None) -> None:
    ids_by_reason: dict[str, list[str]] = {}
    for patch in _state.patches.values() if patches is None else patches:
        if patch.strict and patch.failure:
            ids_by_reason.setdefault(patch.failure, []).append(patch.fault.id)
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
        earlier = {patch: patch.failure for patch in _state.patches.values()}
        bases = set()
        for patch in earlier:
            for fix in patch.waiting:
                if fix.module == module.__name__ and fix in patch.fixes:
                    with _failures_recorded(patch, fix.trainer):
                        patch.bind(fix)
                        bases |= {patch.bases[fix]} if isinstance(fix, EachClass) else set()
        _watch(bases)
        for patch in [patch for patch in earlier if not patch.failure]:
            patch.check_expected(module)
            if patch.failure:
                _report_failure(patch)
        _state.failed_in.setdefault(module.__name__, set()).update(p for p in earlier if p.failure != earlier[p])
        _raise_strict_failures(patch for patch in earlier if patch in _state.failed_in[module.__name__])


def _bind_class(base: type, cls: type) -> None:
    with _lock:
        patches = [patch for patch in _state.patches.values() if patch.bases]
        healthy = [patch for patch in patches if not patch.failure]
        for patch in patches:
            with _failures_recorded(patch):
                patch.bind_class(base, cls)
        _raise_strict_failures(healthy)
