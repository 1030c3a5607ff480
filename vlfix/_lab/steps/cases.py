"""The steps that the census and `doctor --model` take, and the verdict on each, stock and patched."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlfix._lab.case import TOLERANCE, Unavailable, gap
from vlfix._lab.steps.alone import checked_reference
from vlfix._lab.steps.judge import compare
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step

RIGHT, REFUSED, CRASH, WRONG, NOT_RUN = "right", "refused", "crash", "silently wrong", "not run"
CASES: dict[str, dict[str, Any]] = {
    "one picture": {"rows": ["s", "s"], "has_one_question": True},
    "unequal pictures": {"rows": ["s", "w"], "is_reentrant": True},
    "several pictures": {"rows": ["sw", "t"], "is_lora": True, "has_reference": True},
    "a text-only row": {"rows": ["w", "-", "s"], "is_lora": True, "is_reentrant": True},
}


def brief(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
    return re.sub(r"(/[\w.@+-]+){2,}", "...", " ".join(text.split()))[:160]


@dataclass(frozen=True)
class Judged:
    verdict: str
    detail: str = ""
    seen: Recorded | None = None


def judged(plan: Plan, prepare: Callable[[Any], object] = lambda _: None) -> Judged:
    try:
        reference = checked_reference(plan)
        seen = take_step(plan, prepare)
        gaps = compare(plan, seen, reference)
    except Unavailable as reason:
        return Judged(NOT_RUN, brief(reason))
    except Exception as error:
        return Judged(REFUSED if str(error).startswith("vlfix:") else CRASH, brief(error))
    if gaps.worst < TOLERANCE:
        return Judged(RIGHT, seen=seen)
    return Judged(WRONG, f"loss {gaps.loss:.1g}, rollout {gaps.rollout:.1g}, gradient {gaps.gradient:.1g}")


def _are_equal(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return one.keys() == other.keys() and all(value.equal(other[key]) for key, value in one.items())


def side_by_side(stock: Judged, patched: Judged) -> dict[str, Any]:
    """A fault in the model's own forward is in stock's reference too, and shows only against the patched step."""
    case: dict[str, Any] = {}
    if (before := stock.seen) and (after := patched.seen):
        moved = max(gap(logps, after.loss[draw]) for draw, logps in before.loss.items())
        if moved >= TOLERANCE:
            stock = Judged(WRONG, f"consistent with itself, but {moved:.1g} from the mended model")
        else:  # the two modes of checkpointing add gradients up in different orders
            is_same = before.was_reentrant != after.was_reentrant or _are_equal(before.gradient, after.gradient)
            case["same bits"] = is_same and _are_equal(before.loss, after.loss)
    sides = {"stock": stock, "patched": patched}
    details = {f"{side} detail": outcome.detail for side, outcome in sides.items() if outcome.detail}
    return {side: outcome.verdict for side, outcome in sides.items()} | case | details
