"""The probe of fused-head."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan


def _step(family: str) -> float:
    return judge(Plan(family, ["s", "s"], settings={"router_aux_loss_coef": 0.0})).worst


def cases() -> Iterator[Case]:
    if has_trl(">=1.15"):
        yield case(_step, "cohere2_vision")
        yield case(_step, "llama4")
