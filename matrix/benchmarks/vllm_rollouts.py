"""Real SmolVLM-256M, sampled by real vLLM."""

import functools
from collections.abc import Iterator

import torch

import vlfix
from vlfix._lab.ranks import in_a_process
from vlfix._lab.vllm_runs import exact_engines, sampling_gaps

from . import smolvlm
from .measure import Row, row


def _ratios(steps: int) -> tuple[float, float]:
    settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048, "generation_kwargs": None}
    settings |= {"max_steps": steps, "learning_rate": 1e-4, "max_completion_length": 8}
    with exact_engines():
        trainer = smolvlm.trainer(True, tiles_across=2, **settings)
    gaps = torch.cat(sampling_gaps(trainer))
    return float(gaps.exp().mean()), float(gaps.abs().max())


def real_model() -> Iterator[Row]:
    label = "SmolVLM-256M with LoRA on a tiled image, {}: mean importance ratio of a token"
    ratio, gap = in_a_process(functools.partial(_ratios, 1))
    yield row(label.format("one stock step"), ratio)
    yield row("The same: largest gap in a log-prob", gap)
    vlfix.apply()
    ratio, gap = in_a_process(functools.partial(_ratios, 2))
    yield row(label.format("two patched steps"), ratio, "0.99 to 1.01")
    yield row("The same: largest gap in a log-prob", gap, "<= 0.0001")
