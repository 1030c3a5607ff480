"""The probe of text-alone."""

from collections.abc import Iterator

import datasets

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.offline import OfflineStep, offline_error
from vlfix._lab.steps.plan import Plan


def _text_alone(family: str) -> float:
    plan = Plan(family, ["-", "-"], source="messages")
    return offline_error(OfflineStep(plan, stored=datasets.Dataset.from_list))


def cases() -> Iterator[Case]:
    if has_trl(">=0.24"):  # before that, a processor always gets the vision collator
        yield case(_text_alone, "mistral3")
