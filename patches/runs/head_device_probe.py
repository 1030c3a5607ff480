"""The probe of head-device. It uses the stand-in for several GPUs."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.conditions import on_cards
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan


def _split_step(family: str, layout: str) -> float:
    return judge(on_cards(Plan(family, ["s", "s"]), layout)).worst


def cases() -> Iterator[Case]:
    if has_trl(">=1.15"):
        yield case(_split_step, "qwen2_5_vl", "2 or 4 GPUs")
    if has_trl(">=1.20"):  # the census has this family from there
        yield case(_split_step, "glm4v_moe", "7B on 8 GPUs")
