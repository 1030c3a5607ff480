"""The probe of edited-images."""

from collections.abc import Iterator
from typing import Any

from PIL import ImageDraw

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan


def _with_a_reward_that_draws(cls: Any) -> type:
    class Drawing(cls):
        def __init__(self, *, reward_funcs: Any, **others: object) -> None:
            def reward(image: list[Any], **columns: object) -> object:
                for each in image:
                    ImageDraw.Draw(each).rectangle((4, 4, 40, 40), fill="red")
                return reward_funcs(**columns)

            super().__init__(reward_funcs=reward, **others)

    return Drawing


def _a_box_is_drawn(family: str) -> float:
    return judge(Plan(family, ["s", "w"], "RLOO", subclass=_with_a_reward_that_draws)).worst


def cases() -> Iterator[Case]:
    if has_trl(">=0.24"):
        yield case(_a_box_is_drawn, "qwen2_5_vl")
