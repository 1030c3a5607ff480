"""The probe of reward-scaling."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.formula import gradient_error


def _against_the_formula(family: str, scaling: str) -> float:
    return gradient_error(family, loss_type="dr_grpo", scale_rewards=scaling)


def cases() -> Iterator[Case]:
    for scaling in ("group", "none", "batch") if has_trl(">=0.22,<0.24") else ():
        yield case(_against_the_formula, "llava", scaling)
