"""The census's trials: of GRPO, with a tool, on stored rows, and of SFT, DPO and KTO."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import vlfix
from vlfix._lab.case import TOLERANCE, Unavailable
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.alone import checked_reference, gradient_gap
from vlfix._lab.steps.cases import Judged, against, brief, ended_by, side_by_side
from vlfix._lab.steps.offline import FIRST_WITH_IMAGES, Gradient, OfflineStep, right_gradient, take_offline_step
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step
from vlfix._lab.steps.stored import FORMS, NOT_FOR_JSON, STORES, stored_step
from vlfix._lab.steps.tool_calls import RETURNED, tool_step
from vlfix._lab.verdicts import NOT_RUN, RIGHT, WRONG

from .trials import Trial

_OTHER_BITS = "the step is right on stock, and differs with vlfix"


def of_a_plan(plan: Plan, has_speedups: bool = False) -> Trial:
    reference = functools.cache(functools.partial(checked_reference, plan))

    def judge(step: Recorded | Judged) -> Judged:
        try:
            return against(reference(), plan, step)
        except Unavailable as reason:
            return ended_by(reason)

    return Trial(functools.partial(take_step, plan), judge, has_speedups=has_speedups)


def _harm(plan: Plan, stock: Recorded, patched: Recorded) -> str | None:
    def compared(again: Recorded | None = None) -> dict[str, bool]:
        return side_by_side(Judged(RIGHT, seen=stock), Judged(RIGHT, seen=patched), again)

    found = compared()
    # Some releases switch to reentrant checkpointing unasked, and the two modes differ in their last bits.
    if stock.was_reentrant != patched.was_reentrant:
        vlfix.apply(strict=True)
        found = compared(take_step(replace(plan, is_reentrant=stock.was_reentrant)))
    elif stock.was_reentrant and not found["same bits"]:
        # That fix switches the experts' layers. Stock is right without it only since their loss has no weight here.
        vlfix.apply(skip=["balancing-loss"], strict=True)
        found = compared(take_step(plan))
    vlfix.undo()
    if not found["same bits"]:
        return _OTHER_BITS
    return None if found["same batch"] else "the step is right on stock, and vlfix replaces the pixels in its batch"


def beside_stock(plan: Plan) -> Trial:
    return replace(of_a_plan(plan), harm=functools.partial(_harm, plan), verifies_stock=True)


def _by_its_gap(measure: Callable[[], float] | Judged) -> Judged:
    if isinstance(measure, Judged):
        return measure
    try:
        gap = measure()
    except Exception as error:  # the family cannot take that sample even alone
        return Judged(NOT_RUN, brief(error))
    return Judged(RIGHT) if gap < TOLERANCE else Judged(WRONG, f"by {gap:.1g}")


@dataclass(frozen=True)
class ToolCase:
    """Its four completions call the tool no, one, two and no times."""

    rows: str
    returned: object
    source: str = "column"
    is_an_environment: bool = False


TOOL_CASES = {
    "text, beside a column": ToolCase("s w", None),
    "images, beside a column": ToolCase("s w", RETURNED),
    "images from an environment": ToolCase("- -", RETURNED, "messages", is_an_environment=True),
}


def with_a_tool(family: str, case: ToolCase) -> Trial:
    def take(_: object) -> Callable[[], float]:
        measure = tool_step(family, case.rows, case.returned, case.source, case.is_an_environment)
        return functools.partial(measure, case.returned)

    return Trial(take, _by_its_gap)


_STORES = [store for store in STORES if store != "stream" or has_trl(">=1.20")]  # GRPO refuses streams before that
STORED_CASES = {
    f"{form}, {store}": (form, store)
    for form, store in zip(FORMS, itertools.cycle(_STORES))
    if (store != "json" or form not in NOT_FOR_JSON) and (form != "one path in images" or has_trl(">=0.24"))
}
"""The forms of a row take turns at the stores."""


def on_stored_rows(family: str, form: str, store: str) -> Trial:
    return Trial(lambda _: stored_step(family, form, store), _by_its_gap)


_IN_A_COLUMN = Plan("", ["s", "w"])
_INSIDE = Plan("", ["s", "w", "t", "s"], source="messages", is_lora=True, is_reentrant=True)
_OFFLINE = {
    "SFT, a column": OfflineStep(_IN_A_COLUMN),
    "SFT, inside messages, accumulated": OfflineStep(_INSIDE, micro_batch=1, labels="all"),
    "SFT, several images and none": OfflineStep(Plan("", ["sw", "-", "t"]), micro_batch=2),
    "DPO, a column": OfflineStep(_IN_A_COLUMN, "DPO"),
    "DPO, inside messages, accumulated": OfflineStep(replace(_INSIDE, rows=["s", "w", "t"]), "DPO", micro_batch=2),
    "KTO, inside messages": OfflineStep(replace(_INSIDE, rows=["s", "w"]), "KTO"),
}
OFFLINE_CASES = {name: step for name, step in _OFFLINE.items() if has_trl(FIRST_WITH_IMAGES[step.trainer])}


def offline(family: str, step: OfflineStep) -> Trial:
    step = replace(step, plan=replace(step.plan, family=family))

    @functools.cache
    def right() -> Gradient:
        if step.trainer == "SFT" and any(vars(part).get("track_running_stats") for part in tiny(family)[0].modules()):
            raise Unavailable("SFT trains its batch norm, which makes each row depend on the others")
        return right_gradient(step)

    def judge(found: Gradient | Judged) -> Judged:
        try:
            right()
        except Exception as error:  # the family cannot take these rows even one at a time
            return Judged(NOT_RUN, brief(error))
        return found if isinstance(found, Judged) else _by_its_gap(lambda: gradient_gap(found, right()))

    def harm(stock: Gradient, patched: Gradient) -> str | None:
        is_same = stock.keys() == patched.keys() and all(patched[name].equal(stock[name]) for name in stock)
        return None if is_same else _OTHER_BITS

    return Trial(functools.partial(take_offline_step, step), judge, harm)
