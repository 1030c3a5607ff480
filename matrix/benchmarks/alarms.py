"""Counts `verify`'s false alarms on healthy runs, and finds the noise that its tolerances must clear."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch

import vlfix
from vlfix._lab.families import TRAINED, present
from vlfix._lab.families.parts import FIRST_WORD, IMAGE
from vlfix._lab.models import build
from vlfix._lab.steps.written import WrittenStep
from vlfix._verify.verdicts import Verification

from . import smolvlm
from .measure import Row, row

DTYPES = ("float32", "bfloat16", "float16")


def healthy_run(family: str, dtype: str, seed: int) -> tuple[Verification, float]:
    """The checks of a run with settings drawn from the seed, and its temperature."""
    choose, model = random.Random(f"{family} {dtype} {seed}").choice, build(family).to(getattr(torch, dtype))
    if family == "smolvlm":  # on some releases it leaves fp32 pixels for autocast to cast
        patches = model.model.vision_model.embeddings.patch_embedding
        patches.register_forward_pre_hook(lambda layer, pixels: (pixels[0].to(layer.weight.dtype),))
    dropout = choose([0.0, 0.0, 0.1])
    for module in [module for module in model.modules() if hasattr(module, "attention_dropout")]:
        module.attention_dropout = dropout
    settings: dict[str, Any] = {"temperature": choose([0.3, 0.7, 1.0, 1.5]), "top_p": choose([0.5, 0.9, 1.0])}
    settings |= {"generation_kwargs": choose([None, {"suppress_tokens": list(range(IMAGE, FIRST_WORD + 40))}])}
    settings |= {"adapters": choose([None, "text", "all"]), "beta": choose([0.0, 0.1]), "seed": seed}
    settings |= {"gradient_checkpointing_kwargs": {"use_reentrant": choose([False, True])}}
    step = WrittenStep(family, model=model, is_steered=False, gradient_checkpointing=True, **settings)
    for name, weight in step.trainer.model.named_parameters():
        if "lora_B" in name:  # as in a new adapter, so that the policy starts as its reference
            weight.data.zero_()
    verification = vlfix.verify(step.trainer, on_failure="warn")
    step.run()
    return verification, 0 if dropout else settings["temperature"]


def _summary(label: str, runs: dict[str, list[tuple[Verification, float]]]) -> Iterator[Row]:
    everything = [run for own in runs.values() for run, _ in own]
    alarms = sum(any(check.verdict in ("failed", "warning") for check in run.checks) for run in everything)
    yield row(f"False alarms in {len(everything)} healthy runs of {label}", alarms, "0")
    unrun = sum(
        check.verdict == "not checked" for run in everything for check in run.checks if check.name != "reference"
    )
    yield row("Checks that could not run, the reference aside", unrun)
    for dtype, own in runs.items():
        noise = [
            (run[name].figure or 0) * min(heat, 1) for run, heat in own for name in ("rollout", "alone", "reference")
        ]
        yield row(f"Largest log-prob figure in {dtype}, at temperature 1 and without dropout", float(max(noise)))
        yield row(f"Largest gradient figure in {dtype}", float(max(run["gradients"].figure or 0 for run, _ in own)))


def tiny_models() -> Iterator[Row]:
    torch.set_num_threads(1)
    vlfix.apply()
    settings = list(itertools.product(present(*TRAINED), range(4)))
    yield from _summary(
        "tiny models", {dtype: [healthy_run(family, dtype, seed) for family, seed in settings] for dtype in DTYPES}
    )


def real_model() -> Iterator[Row]:
    vlfix.apply()

    def run(dtype: str, with_adapters: bool, temperature: float) -> tuple[Verification, float]:
        settings = {"gradient_checkpointing": True, "beta": 0.1, "temperature": temperature, "top_p": 0.9}
        trainer = smolvlm.trainer(with_adapters, getattr(torch, dtype), **settings)
        verification = vlfix.verify(trainer, on_failure="warn")
        trainer.train()
        return verification, temperature

    runs = {
        "float32": [run("float32", True, 0.7), run("float32", False, 1.0)],
        "bfloat16": [run("bfloat16", True, 1.0)],
    }
    yield from _summary("SmolVLM-256M", runs)
