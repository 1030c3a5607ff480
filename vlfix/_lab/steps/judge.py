"""Compares what a step computed with the reference."""

from dataclasses import dataclass
from typing import Any

from vlfix._lab.case import gap
from vlfix._lab.steps.alone import Reference, checked_reference, gradient_gap
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step


@dataclass(frozen=True)
class Gaps:
    loss: float
    """The worst log-prob of the policy, and of the reference model where there is one."""
    rollout: float
    gradient: float
    """The worst weight's, relative. It is judged for GRPO only."""

    @property
    def worst(self) -> float:
        return max(self.loss, self.rollout, self.gradient)


def compare(plan: Plan, seen: Recorded, reference: Reference) -> Gaps:
    right = {draw: reference.logps(row, draw) for draw, row in seen.rows.items()}
    loss = [gap(seen.loss[draw], logps) for draw, logps in right.items()]
    loss += [gap(logps, reference.of_the_base(seen.rows[draw], draw)) for draw, logps in seen.reference.items()]
    rollout = [gap(seen.rollout[draw], logps) for draw, logps in right.items()]
    gradient = gradient_gap(seen.gradient, reference.gradient(right, seen.advantages)) if plan.trainer == "GRPO" else 0
    return Gaps(max(loss), max(rollout), gradient)


def judge(plan: Plan) -> Gaps:
    reference = checked_reference(plan)
    return compare(plan, take_step(plan), reference)


def step_error(family: str, rows: str, trainer: Any = "GRPO", source: Any = "column") -> float:
    return judge(Plan(family, rows.split(), trainer, source)).worst
