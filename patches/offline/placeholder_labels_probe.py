"""The probe of placeholder-labels."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.offline import FIRST_WITH_IMAGES, OfflineStep, offline_error
from vlfix._lab.steps.plan import Plan


def _whole_conversations(family: str) -> float:
    return offline_error(OfflineStep(Plan(family, ["s", "s"]), labels="all"))


def cases() -> Iterator[Case]:
    for family in ("llava", "gemma3") if has_trl(FIRST_WITH_IMAGES["SFT"]) else ():
        yield case(_whole_conversations, family)
