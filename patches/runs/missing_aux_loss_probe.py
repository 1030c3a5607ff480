"""The probe of missing-aux-loss."""

from collections.abc import Iterator

from trl import GRPOConfig

from vlfix._lab.case import Case, case
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan


def _step(family: str) -> float:
    return judge(Plan(family, ["s", "s"], settings={"router_aux_loss_coef": 0.001})).worst


def cases() -> Iterator[Case]:
    if "router_aux_loss_coef" in GRPOConfig.__dataclass_fields__:
        yield case(_step, "llama4")
