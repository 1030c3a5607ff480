"""Judges a step in half precision, against the error that rounding gives the reference itself."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from vlfix._lab.case import as_distance
from vlfix._lab.models import Hardware, with_bf16_weights
from vlfix._lab.steps.alone import Reference, checked_reference
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step
from vlfix._seams.upstream import Tensor

MOST_TIMES_THE_ROUNDING = 2.0
"""Two errors of the same size in unrelated directions come to 1.4."""


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def in_half_precision(
    plan: Plan, rows: dict[int, int], advantages: dict[int, float], has_bf16_weights: bool
) -> tuple[dict[int, Tensor], dict[str, Tensor]]:
    """Returns the log-probs and the gradient of one sample at a time, under autocast."""
    reference = Reference(plan)
    if has_bf16_weights:
        with_bf16_weights(reference.model)
    with torch.autocast(Hardware.device, torch.bfloat16):
        logps = {draw: reference.logps(row, draw) for draw, row in rows.items()}
    return logps, reference.gradient(logps, advantages)


def times_the_rounding(plan: Plan, seen: Recorded, reference: Reference) -> float:
    """Returns the worst of the loss, the rollout and the gradient: the norm of its error over that of the rounding."""
    right = {draw: reference.logps(row, draw) for draw, row in seen.rows.items()}
    gradient = reference.gradient(right, seen.advantages)
    rounded, rounded_gradient = in_half_precision(plan, seen.rows, seen.advantages, plan.precision == "bf16")

    def error(found: Mapping[Any, Tensor], truth: Mapping[Any, Tensor]) -> Tensor:
        return flat(found.get(key, 0 * value).float() - value for key, value in truth.items()).norm()

    of_the_gradient = error(seen.gradient, gradient) / error(rounded_gradient, gradient)
    of_logps = [error(found, right) / error(rounded, right) for found in (seen.loss, seen.rollout)]
    return max(map(as_distance, [of_the_gradient, *of_logps]))


def step_in_roundings(plan: Plan) -> float:
    reference = checked_reference(plan)
    return times_the_rounding(plan, take_step(plan), reference)
