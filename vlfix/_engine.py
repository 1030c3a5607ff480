"""`apply`, `status` and `undo`: decides which faults to patch, and binds each when its module is there."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType

from . import _registry, _settings, _stack, _startup
from ._binding import TargetMoved
from ._classes import ClassWatcher
from ._fault import EachClass, Fault, matches
from ._imports import when_imported
from ._messages import PatchError, announce, warn
from ._patch import Patch
from ._report import FaultStatus, Report, summarise


class _State:
    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}
        self.skipped: dict[str, str] = {}
        self.watcher: ClassWatcher | None = None
        self.summary = ""


_lock = threading.RLock()
_state = _State()


def apply(
    *,
    only: Iterable[str] | None = None,
    skip: Iterable[str] | None = None,
    strict: bool = False,
    verify: bool | str = False,
) -> Report:
    """Patch the faults that the installed releases have, now or when their module is imported.

    `only` and `skip` take fault ids. Calls add up: a skipped fault stays skipped until `only` names it or
    `undo()` is called. With `strict`, a fix that cannot be bound raises `PatchError` instead of warning.
    `verify=True` calls `vlfix.verify` on every GRPOTrainer built from now on; `verify="warn"` makes its failures
    warnings. VLFIX_SKIP, VLFIX_STRICT and VLFIX_VERIFY add to these arguments, and VLFIX=0 overrules them all.
    """
    if verify not in (True, False, "warn"):
        raise ValueError(f"`verify` takes True, False or 'warn', not {verify!r}")
    return _apply(only, skip, strict or bool(_settings.flag("VLFIX_STRICT")), verify or _settings.verification())


def apply_without_verification() -> Report:
    return _apply(None, None, strict=False, verify=False)


def _apply(only: Iterable[str] | None, skip: Iterable[str] | None, strict: bool, verify: bool | str) -> Report:
    valid = [fault.id for fault in _registry.faults()]
    named = None if only is None else _registry.checked_ids(only, "only")
    skipped = dict.fromkeys(_registry.checked_ids(skip or (), "skip"), "named in skip")
    skipped |= dict.fromkeys(_settings.skipped_ids(valid), "named in VLFIX_SKIP")
    if _settings.is_switched_off():
        with _lock:
            _state.skipped.update(dict.fromkeys(valid, "VLFIX=0 is set"))
        return status()
    _startup.disarm()
    versions = _stack.detect()
    with _lock:
        _select(named, skipped, versions, strict)
        if verify:
            _verify_every_trainer(verify, versions, strict)
        modules = {fix.module for patch in _state.patches.values() for fix in patch.waiting}
    # Outside the lock: this may wait for another thread's import, whose hook needs the lock.
    for module in sorted(modules):
        when_imported(module, _bind_module)
    with _lock:
        report = status()
        is_news = _state.summary != summarise(report)
        _state.summary = summarise(report)
        _raise_strict_failures()
    if is_news:
        announce(summarise(report))
        _warn_if_late()
    return report


def status() -> Report:
    """The versions found, and each fault's state as it is at this moment."""
    # Looking for transformers sets off an armed `vlfix.auto`, so the report shows what that will patch.
    versions = _stack.detect()
    with _lock:
        faults = tuple(_status_of(fault, versions) for fault in _registry.faults())
    return Report(versions, faults, _stack.untested(versions))


def undo() -> None:
    """Restore the originals, and forget what earlier calls asked for."""
    global _state
    _startup.disarm()
    with _lock:
        for patch in reversed(_state.patches.values()):
            patch.remove()
        if _state.watcher:
            _state.watcher.close()
        _state = _State()


def _select(named: set[str] | None, skipped: dict[str, str], versions: dict[str, str | None], strict: bool) -> None:
    for fault_id in named or ():
        _state.skipped.pop(fault_id, None)
    _state.skipped.update(skipped)
    for fault in _registry.faults():
        if fault.id in _state.skipped:
            if patch := _state.patches.pop(fault.id, None):
                patch.remove()
        elif named is not None and fault.id not in named:
            continue
        elif patch := _state.patches.get(fault.id):
            patch.strict |= strict
            with _failures_recorded(patch):
                patch.rebind_displaced()
        elif problem := _version_problem(fault, versions, asked_for=named is not None):
            is_new = all(other.failure != problem for other in _state.patches.values())
            _state.patches[fault.id] = patch = Patch(fault, {}, strict)
            patch.fail(problem)
            if is_new and not strict:
                warn(f"{problem}. Its faults are not patched.")
        elif matches(fault.affects, versions):
            _state.patches[fault.id] = patch = Patch(fault, versions, strict)
            with _failures_recorded(patch):
                if gone := [fix.module for fix in patch.fixes if _stack.lacks_module(fix.module)]:
                    raise TargetMoved(f"{gone[0]} is gone")


def _verify_every_trainer(mode: bool | str, versions: dict[str, str | None], strict: bool) -> None:
    from .verification import for_every_trainer

    record = for_every_trainer("warn" if mode == "warn" else "raise")
    if earlier := _state.patches.pop(record.id, None):
        earlier.remove()
    if (version := versions["trl"]) and _stack.is_parsable(version) and matches(record.affects, versions):
        _state.patches[record.id] = Patch(record, versions, strict)
    else:
        warn("nothing will be verified: that needs the GRPOTrainer of TRL 0.20 or later.")


def _version_problem(fault: Fault, versions: dict[str, str | None], asked_for: bool) -> str | None:
    for package in fault.affects:
        version = versions.get(package)
        # Plenty of users train without TRL, and nothing is wrong unless they ask for one of its fixes.
        if version is None and (package == "transformers" or asked_for):
            return f"{package} is not installed; run `pip install {package}`"
        if version is not None and not _stack.is_parsable(version):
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
    return FaultStatus(fault.id, "skipped", "no call to apply() has asked for it")


@contextlib.contextmanager
def _failures_recorded(patch: Patch) -> Iterator[None]:
    """An exception here would surface inside someone else's import, as a missing model."""
    try:
        yield
    except Exception as error:
        patch.fail(str(error) if isinstance(error, TargetMoved) else f"{type(error).__name__}: {error}")
        if not patch.strict:
            warn(f"{patch.fault.id} is not patched: {patch.failure}. Run `vlfix doctor` to see whether that matters.")


def _raise_strict_failures(patches: Iterable[Patch] | None = None) -> None:
    ids_by_reason: dict[str, list[str]] = {}
    for patch in _state.patches.values() if patches is None else patches:
        if patch.strict and patch.failure:
            ids_by_reason.setdefault(patch.failure, []).append(patch.fault.id)
    if ids_by_reason:
        causes = "; ".join(f"{', '.join(ids)}: {reason}" for reason, ids in ids_by_reason.items())
        raise PatchError(f"vlfix could not patch {causes}. To go on without these fixes, name them in `skip`.")


def _bind_module(module: ModuleType) -> None:
    with _lock:
        watches_classes = False
        for patch in list(_state.patches.values()):
            arriving = [fix for fix in patch.waiting if fix.module == module.__name__]
            with _failures_recorded(patch):
                patch.bind_module(module)
                watches_classes |= any(isinstance(fix, EachClass) for fix in arriving)
        if watches_classes:
            _state.watcher = _state.watcher or ClassWatcher(module.PreTrainedModel, _bind_class)
            _state.watcher.replay()
        _raise_strict_failures(
            patch for patch in _state.patches.values() if any(f.module == module.__name__ for f in patch.fault.fixes)
        )


def _bind_class(cls: type) -> None:
    with _lock:
        healthy = [patch for patch in _state.patches.values() if not patch.failure]
        for patch in healthy:
            with _failures_recorded(patch):
                patch.bind_class(cls)
        _raise_strict_failures(healthy)


def _warn_if_late() -> None:
    """`accelerator.prepare` stores `forward` on the instance, where a later fix on the class cannot reach."""
    accelerator_state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if not getattr(accelerator_state, "_shared_state", None):
        return
    wrappers = {b.owner: b for patch in _state.patches.values() for b in patch.bindings if b.name == "forward"}
    for candidate in gc.get_objects():
        if type(candidate) in wrappers and "_original_forward" in vars(candidate):
            captured = getattr(candidate._original_forward, "__func__", None)
            if captured is not vars(type(candidate))["forward"]:
                warn(
                    f"apply() came too late for a {type(candidate).__name__} that accelerate has already prepared; "
                    "some fixes will not reach it. Call vlfix.apply() before building the model."
                )
                return
