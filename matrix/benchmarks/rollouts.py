"""Rollouts of the real SmolVLM-256M."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import vlfix
from vlfix._lab.models import enable_checkpointing

from . import smolvlm
from .measure import Row, peak_bytes, row


def _laps(roll_out: Callable[..., None]) -> list[float]:
    """The seconds that each token takes, and then those that the call takes to return."""
    marks = [time.perf_counter()]

    def mark(_: Any, scores: Any) -> Any:
        marks.append(time.perf_counter())
        return scores

    roll_out(logits_processor=[mark])
    return [end - start for start, end in itertools.pairwise([*marks, time.perf_counter()])]


def _undisturbed_ratio(first: Callable[..., None], second: Callable[..., None], rounds: int) -> float:
    """Sums each token's best time. A rollout is long enough that other load disturbs nearly every whole one."""
    runs = [(_laps(first), _laps(second)) for _ in range(rounds)]
    totals = [sum(map(min, zip(*side, strict=True))) for side in zip(*runs, strict=True)]
    return totals[0] / totals[1]


def _rollouts(rows: int) -> tuple[Callable[..., None], ...]:
    """With vlfix and checkpointing, with vlfix alone, and on stock with checkpointing and no cache."""
    vlfix.apply()
    model, processor = smolvlm.load()
    inputs = {name: value.repeat_interleave(rows, dim=0) for name, value in smolvlm.prompt(processor).items()}

    def roll_out(is_checkpointed: bool, tokens: int = 128, **own: Any) -> None:
        enable_checkpointing(model.train()) if is_checkpointed else model.gradient_checkpointing_disable()
        model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **own)

    def uncached_on_stock(**own: Any) -> None:
        vlfix.undo()
        roll_out(True, use_cache=False, **own)
        vlfix.apply()

    roll_out(True, 2)
    return functools.partial(roll_out, True), functools.partial(roll_out, False), uncached_on_stock


def against_workarounds() -> Iterator[Row]:
    on, off, uncached = _rollouts(rows=1)
    yield row("A rollout of 128 tokens, checkpointing on over off: time", _undisturbed_ratio(on, off, 8), "<= 1.05")
    yield row("The same: peak memory", peak_bytes(lambda: on(16)) / peak_bytes(lambda: off(16)), "<= 1")
    yield row(
        "The same rollout, stock with use_cache=False over patched: time", _undisturbed_ratio(uncached, on, 2), ">= 5"
    )


def in_a_group() -> Iterator[Row]:
    on, _, uncached = _rollouts(rows=4)
    yield row(
        "A group of 4 such rollouts, stock with use_cache=False over patched: time",
        _undisturbed_ratio(uncached, on, 1),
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
