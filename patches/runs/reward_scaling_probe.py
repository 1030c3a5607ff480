"""The probe of reward-scaling."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.formula import gradient_error
from vlfix._lab.training import has_trl


def _against_the_formula(family: str, scaling: str) -> float:
    return gradient_error(family, loss_type="dr_grpo", scale_rewards=scaling)


def cases() -> Iterator[Case]:
    for scaling in ("group", "none", "batch") if has_trl(">=0.22,<0.24") else ():
        yield case(_against_the_formula, "llava", scaling)
