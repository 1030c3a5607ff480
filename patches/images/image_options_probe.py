"""The probe of image-options."""

import copy
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.alone import checked_reference
from vlfix._lab.steps.judge import compare
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step


def options_error(family: str, rows: str, options: dict[str, object]) -> float:
    """Measures a step against a reference whose image processor has the options as its own settings."""
    plan = Plan(family, rows.split(), settings={"chat_template_kwargs": options})
    reference = checked_reference(plan)
    reference.processor = copy.deepcopy(reference.processor)
    vars(reference.processor.image_processor).update(options)
    return compare(plan, take_step(plan), reference).worst


def _another_mean(family: str) -> float:
    return options_error(family, "s w", {"image_mean": (0.2, 0.2, 0.2)})


def cases() -> Iterator[Case]:
    if has_trl(">=0.25"):
        yield case(_another_mean, "llava")
