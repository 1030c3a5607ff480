"""The probe of vllm-weight-names."""

from collections.abc import Iterator

from vlfix._lab.case import Case
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.shrinking import randomise
from vlfix._lab.steps.plan import Plan
from vlfix._lab.vllm_runs import vllm_cases, vllm_trainer, worst_gap
from vlfix._seams.upstream import Module


def _move_the_tower(model: Module, _: object) -> None:
    randomise(model.model.vision_tower)


def _first_sync(family: str) -> float:
    return worst_gap(vllm_trainer(Plan(family, ["s", "s"], has_one_question=True), _move_the_tower))


def cases() -> Iterator[Case]:
    if RELEASE < (5, 27):  # there vLLM 0.26 cannot start with it
        yield from vllm_cases(_first_sync, "gemma3")
