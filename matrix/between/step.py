"""The census's GRPO step with unequal images. It is judged within the release, and its advantages across releases."""

from typing import Any

import vlfix
from vlfix._lab.steps.cases import CASES, attempted, judged, keep_only_for_a_reference, side_by_side
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded


def grpo_step(family: str) -> dict[str, Any]:
    plan, steps = Plan(family, **CASES["unequal images"]), {}
    vlfix.undo()
    steps["stock"] = attempted(plan)
    vlfix.apply(strict=True)
    steps["patched"] = attempted(plan)
    keep_only_for_a_reference(family)
    advantages = {
        side: [round(value, 4) for value in step.advantages.values()]
        for side, step in steps.items()
        if isinstance(step, Recorded)
    }
    stock, patched = judged(plan, list(steps.values()))
    return side_by_side(stock, patched) | {"advantages": advantages}
