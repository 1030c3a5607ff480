"""Which faults can harm one model on one stack."""

import contextlib
import dataclasses
import inspect

from vlfix._advice.measured import ANY_FAMILY, Versions, is_spared
from vlfix._engine import registry
from vlfix._engine.records import EachClass, Fault
from vlfix._engine.releases import matches
from vlfix._engine.report import Report
from vlfix._seams.models import class_of, is_built_in
from vlfix._seams.subject import Subject

_ORDER = ("wrong", "guard", "crash", "waste")


def on_the_stack(report: Report) -> list[Fault]:
    """Returns the faults that this stack has, the silent ones first. A speed-up is no fault."""
    faults = [fault for fault in registry.faults() if fault.kind in _ORDER]
    present = [fault for fault in faults if report[fault.id].state not in ("not needed", "failed")]
    return sorted(present, key=lambda fault: _ORDER.index(fault.kind))


def meets_a_stock_run(fault: Fault, versions: Versions) -> bool:
    return any(matches(ranges, versions) for ranges in fault.stock_runs)


def meets_any_run(fault: Fault, versions: Versions) -> bool:
    """Says whether it needs no setting but GRPO with checkpointing, and one image a row."""
    is_reached = not versions["trl"] or meets_a_stock_run(fault, versions)
    return is_reached and not fault.setting and not fault.feature


def for_the_model(fault: Fault, subject: Subject) -> Fault:
    """Returns the fault with the setting that this model needs to meet it."""
    with contextlib.suppress(Exception):  # as in `can_harm`
        return dataclasses.replace(fault, setting=fault.setting_for(subject)) if fault.setting_for else fault
    return fault


def family_of(subject: Subject) -> str | None:
    """Returns the model type, or None for code that is not transformers' own, whatever it calls itself."""
    return subject.model.config.model_type if is_built_in(class_of(subject.model)) else None


def _is_picked(fix: EachClass, subject: Subject) -> bool:
    return any(inspect.isfunction(vars(cls).get(fix.method)) and fix.where(cls) for cls in subject.classes)


def is_measured_right(fault: Fault, subject: Subject, versions: Versions) -> bool:
    """Says whether its probe found stock right for this model, on these very releases."""
    # Where no family is special, the probe's verdict counts for all.
    families = [family_of(subject) or "", *([ANY_FAMILY] if fault.harms is Subject.sees_images else [])]
    return any(is_spared(fault, family, versions) for family in families)


def can_harm(fault: Fault, subject: Subject, versions: Versions) -> bool:
    """Says whether the fault can harm this model. In doubt, it can."""
    if is_measured_right(fault, subject, versions):
        return False
    fixes = [fix for fix in fault.fixes if matches(fix.only_on, versions)]
    pickers = [fix for fix in fixes if isinstance(fix, EachClass)]
    try:
        if fault.harms:
            return bool(fault.harms(subject))
        if len(pickers) == len(fixes):
            return any(_is_picked(fix, subject) for fix in pickers)
    except Exception:  # they try the user's processor on blank images, which may fail in any way
        return True
    return not is_spared(fault, ANY_FAMILY, versions)
