"""`apply` and `undo`: the engine's work, joined with the variables, start-up and verification."""

from collections.abc import Iterable

from vlfix import _checkpoints, _late, _moved, _outside, _settings, _summary
from vlfix._engine import selection
from vlfix._engine.records import Fault
from vlfix._engine.report import Report


def _verification(verify: bool | str) -> Fault | None:
    if not verify:
        return None
    from vlfix._verify import for_every_trainer

    return for_every_trainer("warn" if verify == "warn" else "raise")


def verify_stock() -> None:
    """Arms every trainer and patches nothing, as VLFIX_VERIFY asks without VLFIX."""
    _settings.complain_of_unknown_variables()
    selection.apply(only=(), verification=_verification(_settings.verification()))


def apply(
    *,
    only: Iterable[str] | None = None,
    skip: Iterable[str] | None = None,
    strict: bool = False,
    verify: bool | str = False,
    speedups: bool = False,
) -> Report:
    """Patches the faults that the installed releases have, now or when their module is imported.

    `only` and `skip` take fault ids. Calls add up: a skipped fault stays skipped until `only` names it or
    `undo()` is called. With `strict`, a fix that cannot be bound raises `PatchError` instead of warning.
    `verify=True` calls `vlfix.verify` on every `transformers.Trainer`; `verify="warn"` makes its failures
    warnings. `speedups` does a group's shared work once, which changes the order of sums. VLFIX_SKIP, VLFIX_STRICT,
    VLFIX_VERIFY and VLFIX_SPEEDUPS add to these arguments, and VLFIX=0 overrules them all.
    """
    if verify not in (True, False, "warn"):
        raise ValueError(f"`verify` takes True, False or 'warn', not {verify!r}")
    if speedups not in (True, False):
        raise ValueError(f"`speedups` takes True or False, not {speedups!r}. Choose among them with `only` or `skip`.")
    _settings.Startup.is_armed = False
    _settings.complain_of_unknown_variables()
    speedups = speedups or bool(_settings.flag("VLFIX_SPEEDUPS"))
    strict, verify = strict or bool(_settings.flag("VLFIX_STRICT")), verify or _settings.verification()
    hooks = [_checkpoints.RECORD, _late.RECORD, _moved.RECORD, _outside.RECORD, _summary.RECORD]
    report = selection.apply(only, skip, strict, _verification(verify), speedups, hooks)
    _late.catch_up_with_existing_models()
    return report


def undo() -> None:
    """Restores the originals, and forgets what earlier calls asked for."""
    _settings.Startup.is_armed = False
    selection.undo()
