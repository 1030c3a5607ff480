"""The probe of dropped-video."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan


def _step(family: str) -> float:
    """Measures one step, with checkpointing off, since on the older stacks that crashes the rollout first."""
    return judge(Plan(family, ["v", "v"], source="messages", settings={"gradient_checkpointing": False})).worst


def cases() -> Iterator[Case]:
    yield case(_step, "qwen2_5_vl")
