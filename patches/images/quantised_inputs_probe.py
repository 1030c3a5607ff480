"""The probe of quantised-inputs."""

import importlib.util
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.shrinking import architectures
from vlfix._lab.steps.conditions import with_qlora
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING, step_in_roundings


def _right_or_refused(family: str) -> float:
    try:
        return step_in_roundings(with_qlora(Plan(family, ["s", "s"])))
    except ValueError as error:
        if "quantised weight" in str(error):
            return 0
        raise


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("bitsandbytes") and "cosmos3_edge" in architectures():
        yield case(_right_or_refused, "cosmos3_edge", tolerance=MOST_TIMES_THE_ROUNDING)
