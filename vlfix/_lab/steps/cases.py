"""The steps that the census and `doctor --model` take, and the verdict on each, stock and patched."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._engine import selection
from vlfix._lab.case import TOLERANCE, Unavailable
from vlfix._lab.steps.alone import Reference, checked_reference
from vlfix._lab.steps.judge import compare
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step
from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING, times_the_rounding
from vlfix._lab.verdicts import CRASH, NOT_RUN, REFUSED, RIGHT, WRONG

CASES: dict[str, dict[str, Any]] = {
    "one image": {"rows": ["s", "s"], "has_one_question": True},
    "unequal images": {"rows": ["s", "w"], "is_reentrant": True},
    "several images": {"rows": ["sw", "t"], "is_lora": True, "has_reference": True},
    "a text-only row": {"rows": ["w", "-", "s"], "is_lora": True, "is_reentrant": True},
}
FAULTS_OF_ONE_SAMPLE = {
    "patch-positions": ("aria", "idefics2", "idefics3", "smolvlm"),
    "merger-dtype": ("smolvlm",),  # under autocast
    "missing-token-types": ("cosmos3_edge",),
    "tower-attention": ("minimax_m3_vl",),
    "tower-features": ("mllama",),
}
"""The families that stock gets wrong even on one unpadded sample, by fault. Only these fixes enter a reference.

Each has a probe against known values, or against one image at a time.
Any other fix that moves a model shows as a wrong step.
"""


def brief(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
    return re.sub(r"(/[\w.@+-]+){2,}", "...", " ".join(text.split()))[:160]


@dataclass(frozen=True)
class Judged:
    verdict: str
    detail: str = ""
    seen: Recorded | None = None


def ended_by(error: Exception) -> Judged:
    if isinstance(error, Unavailable):
        return Judged(NOT_RUN, brief(error))
    # The second is transformers' own refusal of a mask.
    is_refusal = isinstance(error, ValueError) and str(error).startswith(("vlfix:", "Flash Attention"))
    is_refusal |= type(error).__name__ == "VerificationError" and "vlfix lacks fixes" in str(error)
    return Judged(REFUSED if is_refusal else CRASH, brief(error))


def attempted(plan: Plan, prepare: Callable[[Any], object] = lambda _: None) -> Recorded | Judged:
    """Takes the step with the fixes that are in force. A step that does not finish already has its verdict."""
    try:
        return take_step(plan, prepare)
    except Exception as error:
        return ended_by(error)


def keep_only(fault_ids: Iterable[str]) -> None:
    """Removes every other fix, so that a reference is not built from the code that it judges."""
    selection.undo()
    if chosen := list(fault_ids):
        selection.apply(only=chosen)


def keep_only_for_a_reference(family: str) -> None:
    keep_only(fault for fault, families in FAULTS_OF_ONE_SAMPLE.items() if family in families)


def _in_half_precision(step: Recorded, times: float) -> Judged:
    verdict = RIGHT if times < MOST_TIMES_THE_ROUNDING else WRONG
    return Judged(verdict, f"{times:.2f} times the rounding", step)


def against(reference: Reference, plan: Plan, step: Recorded | Judged) -> Judged:
    if isinstance(step, Judged):
        return step
    try:
        if plan.precision != "fp32":
            return _in_half_precision(step, times_the_rounding(plan, step, reference))
        gaps = compare(plan, step, reference)
    except Exception as error:
        return ended_by(error)
    if gaps.worst < TOLERANCE:
        return Judged(RIGHT, seen=step)
    return Judged(WRONG, f"loss {gaps.loss:.1g}, rollout {gaps.rollout:.1g}, gradient {gaps.gradient:.1g}")


def judged(plan: Plan, steps: Sequence[Recorded | Judged]) -> list[Judged]:
    """Judges several attempts at one plan against the same reference. Call `keep_only` first."""
    try:
        reference = checked_reference(plan)
    except Unavailable as reason:
        return [ended_by(reason)] * len(steps)
    return [against(reference, plan, step) for step in steps]


def _are_equal(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return one.keys() == other.keys() and all(value.equal(other[key]) for key, value in one.items())


def side_by_side(stock: Judged, patched: Judged, in_stocks_mode: Recorded | None = None) -> dict[str, Any]:
    """Returns both verdicts and, where both are right, whether vlfix kept stock's bits and TRL's own batch.

    Some releases switch to reentrant checkpointing unasked, and the two modes differ in their last bits. A patched step
    `in_stocks_mode` then stands in for the comparison.
    """
    case: dict[str, Any] = {}
    if (before := stock.seen) and (after := patched.seen and (in_stocks_mode or patched.seen)):
        is_same = before.was_reentrant != after.was_reentrant or _are_equal(before.gradient, after.gradient)
        case["same bits"] = is_same and _are_equal(before.loss, after.loss)
        case["same batch"] = before.batch_keys == after.batch_keys and _are_equal(before.pixels, after.pixels)
    sides = {"stock": stock, "patched": patched}
    details = {f"{side} detail": outcome.detail for side, outcome in sides.items() if outcome.detail}
    return {side: outcome.verdict for side, outcome in sides.items()} | case | details
