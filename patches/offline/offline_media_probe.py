"""The probe of offline-media."""

from collections.abc import Iterator
from typing import Any

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.offline import FIRST_WITH_IMAGES, OfflineStep, offline_error
from vlfix._lab.steps.plan import Plan


def _inside_messages(family: str, trainer: Any) -> float:
    return offline_error(OfflineStep(Plan(family, ["s", "w"], source="messages"), trainer))


def cases() -> Iterator[Case]:
    for trainer, releases in FIRST_WITH_IMAGES.items():
        if has_trl(releases):
            yield case(_inside_messages, "llava", trainer)
