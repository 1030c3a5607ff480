"""The probe of vllm-prompts."""

from collections.abc import Iterator

from vlfix._lab.case import Case
from vlfix._lab.steps.plan import Plan
from vlfix._lab.vllm_runs import vllm_cases, vllm_trainer, worst_gap


def _rollout(family: str) -> float:
    return worst_gap(vllm_trainer(Plan(family, ["s", "w"])))


def cases() -> Iterator[Case]:
    yield from vllm_cases(_rollout, "qwen2_5_vl")
