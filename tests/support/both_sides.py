"""One GRPO step on stock and with vlfix, each judged against one sample at a time."""

from stacks import has

import vlfix
from vlfix._lab.steps.cases import FAULTS_OF_ONE_SAMPLE, attempted, judged, keep_only, side_by_side
from vlfix._lab.steps.plan import Plan
from vlfix._lab.verdicts import CRASH, NOT_RUN, RIGHT, WRONG

WITH_REFERENCE = {"is_lora": True, "has_reference": True}
# Between them: TRL's own route, an input at its default, tiles, tickets, token types, and a text-only row.
PLANS = {
    "qwen": Plan("qwen2_5_vl", ["s", "w"], **WITH_REFERENCE),
    "llava": Plan("llava", ["s", "w"]),
    "onevision": Plan("llava_onevision", ["s", "w"]),
    "internvl": Plan("internvl", ["s", "w"], **WITH_REFERENCE),
    "mllama": Plan("mllama", ["s", "w"], **WITH_REFERENCE),
    "gemma3": Plan("gemma3", ["s", "w"]),
}
if has(trl=">=0.24"):
    PLANS["mixed"] = Plan("qwen2_5_vl", ["sw", "-"], **WITH_REFERENCE)
    PLANS["mixed tiles"] = Plan("llava_onevision", ["sw", "-"], **WITH_REFERENCE)
if has(trl=">=0.25"):
    PLANS["video"] = Plan("qwen2_5_vl", ["v", "s"], source="messages", **WITH_REFERENCE)


def steps_of(plan, prepare=lambda _: None, apply=lambda: vlfix.apply(strict=True)):
    vlfix.undo()
    stock = attempted(plan, prepare)
    apply()
    return stock, attempted(plan, prepare)


def verdicts(plan, steps):
    keep_only(fault for fault, families in FAULTS_OF_ONE_SAMPLE.items() if plan.family in families)
    return side_by_side(*judged(plan, steps))


def assert_no_harm(case):
    """Where stock is right, vlfix has its bits. Where stock crashes, vlfix is right or stops."""
    assert NOT_RUN not in (case["stock"], case["patched"]), case
    if case["stock"] == RIGHT:
        assert case["patched"] == RIGHT and case["same bits"] and case["same batch"], case
    if case["stock"] == CRASH:
        assert case["patched"] != WRONG, case
