"""Tells what the checks found, and which known faults are left unpatched."""

import sys

from vlfix._advice.harms import can_harm, meets_a_stock_run
from vlfix._engine import registry
from vlfix._engine.messages import is_first_rank, warn
from vlfix._engine.records import Fault
from vlfix._engine.report import Report
from vlfix._engine.selection import status
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.rollout import outside_the_rollout
from vlfix._seams.upstream import Trainer
from vlfix._verify.state import same_randomness
from vlfix._verify.verdicts import FAILED, WARNING, Verification, VerificationError, explain


def _suspects(trainer: Trainer, report: Report) -> list[Fault]:
    """Returns the unpatched faults that can harm this model."""
    subject, faults = Subject.of(trainer), [fault for fault in registry.faults() if fault.kind != "speed-up"]
    unpatched = [fault for fault in faults if report[fault.id].state in ("skipped", "failed", "displaced")]
    with same_randomness(trainer.accelerator.device), outside_the_rollout():
        return [fault for fault in unpatched if can_harm(fault, subject, report.versions)]


def conclude(verification: Verification, trainer: Trainer, on_failure: str) -> None:
    checks, report = verification.checks, status()
    suspects = _suspects(trainer, report)
    names, silent = [fault.id for fault in suspects], [fault for fault in suspects if fault.kind == "wrong"]
    verification.unpatched = [fault.id for fault in silent if meets_a_stock_run(fault, report.versions)]
    if is_first_rank():
        print(f"vlfix: the first step\n{verification}", file=sys.stderr, flush=True)
        if verification.unpatched:
            warn(
                "known faults that one step may not show can harm this model, and are not patched: "
                f"{', '.join(verification.unpatched)}. Call vlfix.apply() before building the model."
            )
    failed, doubtful = ([check for check in checks if check.verdict == verdict] for verdict in (FAILED, WARNING))
    if doubtful:
        warn(f"{explain(doubtful, report, names)}\nThat is fine if the reference is meant to differ.")
    if failed and on_failure == "raise":
        raise VerificationError(f"vlfix: this run would not train correctly.\n{explain(failed, report, names)}", checks)
    if failed:
        warn(f"this run will not train correctly.\n{explain(failed, report, names)}")
