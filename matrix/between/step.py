"""The census's GRPO step with unequal images. It is judged within the release, and its advantages across releases."""

from typing import Any

import vlfix
from vlfix._lab.steps.cases import CASES, FAULTS_OF_ONE_SAMPLE, attempted, judged, keep_only, side_by_side
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded

_IN_THE_REFERENCE = ("image-positions", "missing-token-types", "missing-pad-id", "merger-blocks")
"""Some releases need these even for one sample. The comparison with the other releases judges them."""


def grpo_step(family: str) -> dict[str, Any]:
    plan, steps = Plan(family, **CASES["unequal images"]), {}
    vlfix.undo()
    steps["stock"] = attempted(plan)
    vlfix.apply(strict=True)
    steps["patched"] = attempted(plan)
    keep_only([*_IN_THE_REFERENCE, *(fault for fault, own in FAULTS_OF_ONE_SAMPLE.items() if family in own)])
    advantages = {
        side: [round(value, 4) for value in step.advantages.values()]
        for side, step in steps.items()
        if isinstance(step, Recorded)
    }
    stock, patched = judged(plan, list(steps.values()))
    return side_by_side(stock, patched) | {"advantages": advantages}
