"""The probe of vllm-stale-features."""

from collections.abc import Iterator

from vlfix._lab.case import Case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.plan import Plan
from vlfix._lab.vllm_runs import vllm_cases, vllm_trainer, worst_gap


def _second_step(family: str) -> float:
    return worst_gap(vllm_trainer(Plan(family, ["s", "w"], settings={"max_steps": 2, "learning_rate": 1e-2})))


def cases() -> Iterator[Case]:
    if has_trl("<1.21"):  # on later ones, this step shows only vllm-prompts
        yield from vllm_cases(_second_step, "qwen2_5_vl")
