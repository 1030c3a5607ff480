"""Tells what the checks found, and which known faults are left unpatched."""

import sys

from vlfix._advice.harms import can_harm, meets_a_stock_run
from vlfix._coverage import covered
from vlfix._engine import registry
from vlfix._engine.messages import is_first_rank, warn
from vlfix._engine.records import Fault
from vlfix._engine.report import Report
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.rollout import outside_the_rollout
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer
from vlfix._verify.policy import Policy
from vlfix._verify.state import same_randomness
from vlfix._verify.verdicts import FAILED, WARNING, Verification, VerificationError, explain, how_to_patch


def _suspects(policy: Policy, report: Report) -> list[Fault]:
    """Returns the unpatched faults that can harm this model."""
    if policy.obstacle:
        return []
    subject = Subject(policy.core, policy.processor, policy.tokenizer)
    faults = [fault for fault in registry.faults() if fault.kind != "speed-up"]
    unpatched = [fault for fault in faults if report[fault.id].state in ("skipped", "failed", "displaced", "bypassed")]
    with same_randomness(*policy.devices), outside_the_rollout():
        return [fault for fault in unpatched if can_harm(fault, subject, report.versions)]


def conclude(
    verification: Verification, policy: Policy, trainer: Trainer | None, on_failure: str, way_past: str = ""
) -> None:
    checks, report = verification.checks, covered(trainer)
    suspects = _suspects(policy, report)
    names, silent = [fault.id for fault in suspects], [fault for fault in suspects if fault.kind == "wrong"]
    verification.unpatched = [fault.id for fault in silent if meets_a_stock_run(fault, report.versions)]
    # A fault that the trainer goes round, or whose fix has failed, has had its own warning.
    unasked = [name for name in verification.unpatched if report[name].state not in ("bypassed", "failed")]
    moved = state_of(trainer).what_moved if trainer else ""
    if is_first_rank():
        print(f"vlfix: the first {'step' if trainer else 'batch'}\n{verification}", file=sys.stderr, flush=True)
        if unasked:
            warn(
                "known faults that one step may not show can harm this model, and are not patched: "
                f"{', '.join(unasked)}. {how_to_patch(unasked, report)}"
            )
        if reason := verification.why_unchecked():
            warn(f"this run has not been verified: {reason}.")
    failed, doubtful = ([check for check in checks if check.verdict == verdict] for verdict in (FAILED, WARNING))
    if doubtful:
        warn(f"{explain(doubtful, report, names)}\nThat is fine if it is meant.")
    if failed and on_failure == "raise":
        lines = f"vlfix: this run would not train correctly. {moved}".rstrip(), explain(failed, report, names), way_past
        raise VerificationError("\n".join(filter(None, lines)), checks)
    if failed:
        warn(f"this run will not train correctly.\n{explain(failed, report, names)}")
