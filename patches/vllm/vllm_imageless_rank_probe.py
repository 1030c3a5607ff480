"""The probe of vllm-imageless-rank."""

import functools
import importlib.util
from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.plan import Plan
from vlfix._lab.vllm_runs import checkpoint, vllm_trainer, worst_gap


def _on_a_rank(family: str, _rank: int) -> float:
    return worst_gap(vllm_trainer(Plan(family, ["s", "w", "-", "-"])))


def _imageless_rank(family: str) -> float:
    checkpoint(family)
    return float(max(on_two_ranks(functools.partial(_on_a_rank, family), seconds=300, patience=60)))


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("vllm") and not torch.cuda.is_available():  # the ranks run on the CPU
        yield case(_imageless_rank, "qwen2_5_vl")
