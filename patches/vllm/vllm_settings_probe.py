"""The probe of vllm-settings."""

from collections.abc import Iterator

from vlfix._lab.case import Case
from vlfix._lab.steps.plan import Plan
from vlfix._lab.vllm_runs import vllm_cases, vllm_trainer, worst_gap
from vlfix._seams.upstream import Processor


def _normalise_otherwise(_: object, processor: Processor) -> None:
    processor.image_processor.image_mean = [0.1, 0.2, 0.9]


def _own_mean(family: str) -> float:
    return worst_gap(vllm_trainer(Plan(family, ["s", "w"]), _normalise_otherwise))


def cases() -> Iterator[Case]:
    yield from vllm_cases(_own_mean, "qwen2_5_vl")
