"""What the speed-ups save where vLLM samples, and where the weights are sharded."""

import functools
from collections.abc import Iterator

import torch

from vlfix._lab.ranks import in_a_process, on_two_ranks
from vlfix._lab.stand_ins import sharding
from vlfix._lab.vllm_runs import exact_engines

from .measure import Row, row
from .recipes import RECIPES, WITH_DROPOUT, Recipe
from .sharing import counted, qwen

_RECIPES = {"`trl` with its dropout": WITH_DROPOUT, "`unsloth`": RECIPES["unsloth"], "`geo3k`": RECIPES["geo3k"]}
_SIDES = ("patched", "speed-ups")
_SHARDINGS = {"zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp2": "FSDP2"}


def _on_a_rank(side: str, recipe: Recipe, kind: str, _: int) -> float:
    return float(counted(side, recipe, qwen, **sharding.arguments(kind, False, False))["flops"])


def sharded() -> Iterator[Row]:
    torch.set_num_threads(1)
    qwen()
    for name, recipe in list(_RECIPES.items())[:2]:  # a micro-batch holds a whole group, and one row
        gains = []
        for kind in _SHARDINGS:
            jobs = [functools.partial(_on_a_rank, side, recipe, kind) for side in _SIDES]
            plain, ours = (sum(on_two_ranks(job, seconds=600, patience=300)) for job in jobs)
            gains.append(f"{plain / ours:.2f}")
        what = f"{name}, on two ranks: times fewer FLOPs under {', '.join(_SHARDINGS.values())}"
        yield row(what, "; ".join(gains), "at least 1")


def _beside_an_engine(side: str, recipe: Recipe) -> float:
    with exact_engines():
        settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 512}
        return float(counted(side, recipe, qwen, **settings)["flops"])


def with_vllm() -> Iterator[Row]:
    for name, recipe in _RECIPES.items():
        plain, ours = (in_a_process(functools.partial(_beside_an_engine, side, recipe)) for side in _SIDES)
        yield row(f"{name}, with vLLM's rollouts: times fewer FLOPs in the trainer", plain / ours, "at least 1")
