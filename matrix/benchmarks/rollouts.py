"""Rollouts of the real SmolVLM-256M."""

import functools
from collections.abc import Iterator
from typing import Any

import vlfix
from vlfix.probes._models import enable_checkpointing

from . import smolvlm
from .measure import Row, peak_bytes, ratio, row, seconds


def against_workarounds() -> Iterator[Row]:
    vlfix.apply()
    model, processor = smolvlm.load()
    inputs = smolvlm.prompt(processor)

    def roll_out(is_checkpointed: bool, tokens: int = 128, **own: Any) -> None:
        enable_checkpointing(model.train()) if is_checkpointed else model.gradient_checkpointing_disable()
        model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **own)

    roll_out(True, 2)
    on, off = functools.partial(roll_out, True), functools.partial(roll_out, False)
    times = functools.partial(seconds, on), functools.partial(seconds, off)
    yield row("A rollout of 128 tokens, checkpointing on over off: time", ratio(*times, pairs=5), "<= 1.05")
    yield row("The same: peak memory", peak_bytes(lambda: on(16)) / peak_bytes(lambda: off(16)), "<= 1")
    patched = seconds(on)
    vlfix.undo()
    yield row(
        "The same rollout, stock with use_cache=False over patched: time",
        seconds(lambda: on(use_cache=False)) / patched,
        ">= 5",
    )


def red_circle() -> Iterator[Row]:
    for side in ("stock", "patched"):
        model, processor = smolvlm.load()
        inputs = smolvlm.prompt(processor)
        tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        yield row(
            f"SmolVLM-256M in fp32 on a red circle, {side}", processor.decode(tokens, skip_special_tokens=True).strip()
        )
        vlfix.apply()
