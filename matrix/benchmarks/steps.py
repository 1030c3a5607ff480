"""What a GRPO step costs."""

import functools
import gc
import random
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
import transformers
import trl
from datasets import Dataset
from trl import GRPOTrainer

import vlfix
from vlfix._lab.families import processor
from vlfix._lab.models import build, enable_checkpointing, gradients
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.answers import with_answers
from vlfix._lab.steps.offline import OfflineStep
from vlfix._lab.steps.plan import Plan, reward_of
from vlfix._lab.steps.written import arguments, dataset
from vlfix._seams.trainers.state import state_of
from vlfix.patches.images._trls_route import how_often_carried

from . import smolvlm
from .measure import Action, Row, peak_bytes, ratio, row, seconds


def _stepper(trainer: Any) -> Action:
    """After one ordinary step, a function that repeats it: the same rollout, loss and backward pass."""
    trainer.train()
    batch = next(iter(trainer.get_train_dataloader()))

    def step() -> None:
        transformers.set_seed(0)
        trainer.model.zero_grad()
        trainer.training_step(trainer.model, batch, None)

    return step


def _side(is_patched: bool, gauge: Callable[[Action], float], action: Action) -> Callable[[], float]:
    def measure() -> float:
        vlfix.undo()
        if is_patched:
            vlfix.apply()
        return gauge(action)

    return measure


def _beneath(frames: int, action: Action) -> Any:
    return _beneath(frames - 1, action) if frames else action()


def _overhead(trainer: Any, label: str, target: str, pairs: int, repeats: int = 1) -> Iterator[Row]:
    step, depths = _stepper(trainer), random.Random(0)

    def fastest(action: Action) -> float:
        # CPython maps its frame stack in 16 KiB chunks, and a hot call at a chunk's edge maps one each time. Where
        # the edge falls moves a tiny step by a tenth, either way, so each side is timed at many depths.
        return _beneath(depths.randrange(200), lambda: min(seconds(action) for _ in range(repeats)))

    yield row(
        f"A step on {label}, patched over stock: time",
        ratio(_side(True, fastest, step), _side(False, fastest, step), pairs),
        target,
    )
    peaks, found = [], []
    for is_patched in (True, False):
        trainer.model.zero_grad()
        peaks.append(_side(is_patched, peak_bytes, step)())
        found.append(gradients(trainer.model))
    yield row("The same: peak memory", peaks[0] / peaks[1], "<= 1")
    yield row("The same: gradients are bit-identical", bool(found[0].equal(found[1]) and found[0].any()), "True")


def tiny_overhead() -> Iterator[Row]:
    torch.set_num_threads(1)
    settings = arguments(max_completion_length=16, generation_kwargs={"suppress_tokens": list(range(16))})
    parts = {"args": settings, "train_dataset": dataset(), "processing_class": processor("idefics3")}
    trainer = GRPOTrainer(
        build("idefics3"), lambda completions, **_: list(map(float, range(len(completions)))), **parts
    )
    yield from _overhead(trainer, "a tiny Idefics3", "<= 1.03", pairs=150, repeats=3)


def _whole_runs(make: Callable[[], Any], pairs: int) -> float:
    """The time of `train()`, patched over stock. Each run has a new trainer, so it pays for all that is done once."""
    depths = random.Random(0)

    def run(_: Action) -> float:
        trainer = make()
        trainer.remove_callback(transformers.PrinterCallback)
        return _beneath(depths.randrange(200), lambda: seconds(trainer.train))

    torch.set_num_threads(1)
    sides = [_side(is_patched, run, list) for is_patched in (True, False)]
    sides[0]()
    gc.freeze()  # each trainer collects garbage, and would walk all that has been imported
    return ratio(sides[0], sides[1], pairs)


def six_tiny_steps() -> Iterator[Row]:
    def make() -> Any:
        settings = {"max_completion_length": 16, "generation_kwargs": {"suppress_tokens": list(range(16))}}
        parts = {"args": arguments(max_steps=6, **settings), "train_dataset": dataset()}
        return GRPOTrainer(build("idefics3"), reward_of, processing_class=processor("idefics3"), **parts)

    yield row(
        "Six steps on a tiny Idefics3 with a new trainer, patched over stock: time", _whole_runs(make, 40), "<= 1.05"
    )


def offline_overhead() -> Iterator[Row]:
    """With an `images` column and no accumulation, which stock gets right."""
    model, prepare = smolvlm.load()
    model = peft.get_peft_model(model, smolvlm.adapters())
    rows = OfflineStep(Plan("", ["s"])).rows()
    with tempfile.TemporaryDirectory() as folder:

        def make(steps: int, model: Any, prepare: Any) -> Any:
            settings = {
                "use_cpu": True,
                "bf16": False,
                "report_to": "none",
                "save_strategy": "no",
                "disable_tqdm": True,
            }
            config = trl.SFTConfig(folder, max_steps=steps, per_device_train_batch_size=1, **settings)
            return trl.SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=prepare)

        real = _whole_runs(lambda: make(1, model, prepare), 8)
        yield row("An SFT step on SmolVLM-256M, patched over stock: time", real, "<= 1.02")
        small = _whole_runs(lambda: make(30, tiny("llava")[0], with_answers(tiny("llava")[1])), 20)
        yield row("The same, for 30 steps on a tiny LLaVA", small, "<= 1.05")


def real_overhead() -> Iterator[Row]:
    yield from _overhead(smolvlm.trainer(with_adapters=True), "SmolVLM-256M", "<= 1.01", pairs=12)


def media_route() -> Iterator[Row]:
    """Families that need this route have no right stock step to compare with, so SmolVLM is sent along it."""
    trainer = smolvlm.trainer(with_adapters=True)
    state_of(trainer).results[how_often_carried, 1, False] = "never"
    yield from _overhead(trainer, "SmolVLM-256M by vlfix's own route for images", "<= 1.02", pairs=6)


def checkpointing() -> Iterator[Row]:
    vlfix.apply()
    on, off = (_stepper(smolvlm.trainer(False, gradient_checkpointing=flag)) for flag in (True, False))
    label = "A full fine-tuning step on SmolVLM-256M, checkpointing on over off"
    yield row(f"{label}: time", ratio(functools.partial(seconds, on), functools.partial(seconds, off), 1))
    yield row("The same: peak memory", peak_bytes(on) / peak_bytes(off), "< 1")


def frozen_tower() -> Iterator[Row]:
    def prepared() -> Callable[[], float]:
        model, prepare = smolvlm.load()
        enable_checkpointing(model)
        model, inputs = peft.get_peft_model(model, smolvlm.adapters()).train(), smolvlm.prompt(prepare)
        return lambda: seconds(lambda: model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward())

    stock = prepared()
    vlfix.apply(only=["frozen-tower"])
    label = "Forward and backward with LoRA on SmolVLM-256M's language model, stock over patched: time"
    yield row(label, ratio(stock, prepared(), 3), ">= 2")


def verifying() -> Iterator[Row]:
    vlfix.apply()
    for label, with_adapters in (("LoRA", True), ("full fine-tuning", False)):
        trainer = smolvlm.trainer(with_adapters, gradient_checkpointing=True)
        step = _stepper(trainer)

        def checked(trainer: Any = trainer, step: Action = step) -> None:
            vlfix.verify(trainer)
            step()

        yield row(
            f"verify on SmolVLM-256M, {label}, 2 rows: added time in steps",
            seconds(checked) / seconds(step) - 1,
            "<= 2",
        )
        yield row("The same: peak memory over a step's", peak_bytes(checked) / peak_bytes(step), "<= 1.1")
