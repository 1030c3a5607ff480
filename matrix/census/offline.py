"""The census's steps of SFT, DPO and KTO."""

import contextlib
import io
from dataclasses import replace
from typing import Any

import vlfix
from vlfix._lab.case import TOLERANCE, Unavailable
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import Judged, brief, ended_by, keep_only_for_a_reference
from vlfix._lab.steps.offline import FIRST_WITH_IMAGES, Gradient, OfflineStep, right_gradient, take_offline_step
from vlfix._lab.steps.plan import Plan
from vlfix._lab.training import has_trl
from vlfix._lab.verdicts import NOT_RUN, RIGHT, WRONG

_IN_A_COLUMN = Plan("", ["s", "w"])
_INSIDE = Plan("", ["s", "w", "t", "s"], source="messages", is_lora=True, is_reentrant=True)
_STEPS = {
    "SFT, a column": OfflineStep(_IN_A_COLUMN),
    "SFT, inside messages, accumulated": OfflineStep(_INSIDE, micro_batch=1, labels="all"),
    "SFT, several images and none": OfflineStep(Plan("", ["sw", "-", "t"]), micro_batch=2),
    "DPO, a column": OfflineStep(_IN_A_COLUMN, "DPO"),
    "DPO, inside messages, accumulated": OfflineStep(replace(_INSIDE, rows=["s", "w", "t"]), "DPO", micro_batch=2),
    "KTO, inside messages": OfflineStep(replace(_INSIDE, rows=["s", "w"]), "KTO"),
}
OFFLINE_STEPS = {name: step for name, step in _STEPS.items() if has_trl(FIRST_WITH_IMAGES[step.trainer])}


def _taken(step: OfflineStep, stops: list[Any] | None = None) -> Gradient | Judged:
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            if stops is None:
                return take_offline_step(step)
            return take_offline_step(step, lambda trainer: stops.append(vlfix.verify(trainer, on_failure="warn")))
    except Exception as error:
        return ended_by(error)


def _fields(side: str, found: Gradient | Judged, right: Gradient) -> dict[str, Any]:
    if not isinstance(found, Judged):
        found = Judged(RIGHT) if (gap := gradient_gap(found, right)) < TOLERANCE else Judged(WRONG, f"by {gap:.1g}")
    return {side: found.verdict} | ({f"{side} detail": found.detail} if found.detail else {})


def offline_case(family: str, step: OfflineStep) -> dict[str, Any]:
    """Returns both verdicts, whether a step that is right on stock keeps its bits, and what `verify` stopped."""
    step, armed = replace(step, plan=replace(step.plan, family=family)), list[Any]()
    keep_only_for_a_reference(family)
    try:
        if step.trainer == "SFT" and any(vars(part).get("track_running_stats") for part in tiny(family)[0].modules()):
            raise Unavailable("SFT trains its batch norm, which makes each row depend on the others")
        right = right_gradient(step)
    except Exception as error:  # the family cannot take these rows even one at a time
        return {"stock": NOT_RUN, "patched": NOT_RUN, "patched detail": brief(error)}
    vlfix.undo()
    stock = _taken(step)
    vlfix.apply(strict=True)
    patched = _taken(step, armed)
    case = _fields("stock", stock, right) | _fields("patched", patched, right)
    if case["stock"] == RIGHT and isinstance(stock, dict) and isinstance(patched, dict):
        case["same bits"] = stock.keys() == patched.keys() and all(patched[name].equal(stock[name]) for name in stock)
    stops = [check.name for each in armed for check in each.checks if check.verdict == "failed"]
    return case | ({"verify": stops} if stops else {})
