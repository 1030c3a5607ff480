"""The probe of skipped-batches."""

import contextlib
import io
import tempfile
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl, needing_a_kernel
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.trainers import trainer_for


def _extra_rollouts(family: str) -> float:
    """Counts the rollouts beyond the one that two micro-batches of four rows need."""
    rows: list[int] = []

    def reward(row: list[int], **_: object) -> list[float]:
        rows.extend(row)
        return [0.0] * len(row)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), needing_a_kernel():
        trainer = trainer_for(Plan(family, ["s", "s"], "RLOO"), *tiny(family), folder)
        trainer.reward_funcs = [reward]
        trainer.train()
    return abs(len(rows) / 4 - 1)


def cases() -> Iterator[Case]:
    if has_trl(">=0.25"):
        yield case(_extra_rollouts, "llava")
