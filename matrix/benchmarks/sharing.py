"""What the speed-ups save on public recipes, beside stock and PrefixGrouper in the same run."""

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy
import torch
import trl.trainer.utils

import vlfix
from vlfix._lab.models import Hardware

from . import peer, recipes, smolvlm
from .measure import Gauge, Row, row
from .meters import Flops, HostReads, python_calls
from .recipes import RECIPES, Recipe, Run

_DIVISOR, _PAIRS = 8, 5
_SIDES: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "patched": {},
    "speed-ups": {"speedups": True},
    # It only scores, so it gets vlfix's speed-ups for the images, the rollout and the order of the rows.
    "PrefixGrouper": {"speedups": True, "skip": ["shared-prompt", "zero-advantages"]},
}
Maker = Callable[[], tuple[Any, Any]]


@contextlib.contextmanager
def _run(side: str, recipe: Recipe, make: Maker, divisor: int = _DIVISOR, **settings: Any) -> Iterator[Run]:
    vlfix.undo()
    if (options := _SIDES[side]) is not None:
        vlfix.apply(strict=True, **options)
    run = Run(recipe, *make(), divisor, **settings)
    if settings.get("use_vllm"):
        run.steer_vllm()
    with peer.prefix_grouper(run.trainer) if side == "PrefixGrouper" else contextlib.nullcontext():
        yield run


def counted(side: str, *given: Any, **settings: Any) -> dict[str, Any]:
    # As on a GPU, where TRL's fused head scores only the completions' real tokens.
    as_on_a_gpu = mock.patch.object(trl.trainer.utils, "_use_triton", lambda _: True, create=True)
    with _run(side, *given, **settings) as run, as_on_a_gpu, Flops() as flops, Gauge() as gauge:
        run.train()
    gradient = numpy.concatenate(run.gradients or [[]])
    return {"flops": flops.total, "bytes": gauge.peak, "tokens": run.completions, "gradient": gradient}


def _timed(side: str, *given: Any, **settings: Any) -> dict[str, float]:
    """`decoding` is the seconds from a rollout's first token to its last."""
    with _run(side, *given, **settings) as run:
        draws, on_gpu = dict[int, list[float]](), Hardware.device == "cuda"
        run.at_each_token = lambda: draws.setdefault(len(run.completions), []).append(time.perf_counter())
        gc.collect()
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        run.train()
        if on_gpu:
            torch.cuda.synchronize()
        figures = {"seconds": time.perf_counter() - start, "decoding": sum(t[-1] - t[0] for t in draws.values())}
    return figures | ({"bytes": torch.cuda.max_memory_allocated()} if on_gpu else {})


def _checked(found: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    gap = numpy.linalg.norm(found["gradient"] - plain["gradient"]) / numpy.linalg.norm(plain["gradient"])
    if found["tokens"] != plain["tokens"] or not gap < 1e-5:
        raise RuntimeError(f"That run is another one: its tokens differ, or its gradient does, by {gap:.1g}.")
    return found


def qwen() -> tuple[Any, Any]:
    return recipes.two_layers("qwen2_5_vl")


def _with_its_spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def recipes_without_dropout() -> Iterator[Row]:
    torch.set_num_threads(1)
    for (name, recipe), target in zip(RECIPES.items(), (3.2, 3.0, 4.4, 2.7), strict=True):
        plain, ours = (counted(side, recipe, qwen) for side in ("patched", "speed-ups"))
        fewer = plain["flops"] / _checked(ours, plain)["flops"]
        yield row(f"`{name}`, Qwen2.5-VL: times fewer FLOPs than with the speed-ups off", fewer, f"at least {target}")


def beside_the_peer() -> Iterator[Row]:
    torch.set_num_threads(1)
    _timed("speed-ups", RECIPES["vlm_r1"], qwen)  # the imports
    gc.freeze()
    sides, make = ("speed-ups", "PrefixGrouper"), recipes.twenty_million_weights
    for name, recipe in RECIPES.items():
        ours, theirs = (counted(side, recipe, make) for side in sides)
        _checked(ours, theirs)
        orders = [sides[:: (-1) ** pair] for pair in range(_PAIRS)]
        turns = [{side: _timed(side, recipe, make)["seconds"] for side in order} for order in orders]
        times = _with_its_spread([turn[sides[0]] / turn[sides[1]] for turn in turns])
        yield row(f"`{name}`, 20M weights, vlfix over PrefixGrouper: time", times, "under 1")
        for what, figure in (("FLOPs", "flops"), ("peak memory", "bytes")):
            yield row(f"The same: {what}", ours[figure] / theirs[figure], "under 1")


def other_models() -> Iterator[Row]:
    torch.set_num_threads(1)
    cases = [(family, "`geo3k`", RECIPES["geo3k"]) for family in ("qwen3_5", "gemma4", "qwen3_vl_moe", "gemma3")]
    for family, name, recipe in [*cases, ("qwen2_5_vl", "`trl` with LoRA dropout", recipes.WITH_DROPOUT)]:
        make = lambda family=family: recipes.two_layers(family)  # noqa: E731
        plain, ours = (counted(side, recipe, make) for side in ("patched", "speed-ups"))
        if not recipe.lora_dropout:  # tests/patches/speedups/test_dropout.py compares the means over seeds
            _checked(ours, plain)
        figures = f"{plain['flops'] / ours['flops']:.2f}; {ours['bytes'] / plain['bytes']:.2f}"
        target = f"at least { {'qwen3_5': 2.4, 'gemma4': 2.3, 'qwen2_5_vl': 3.2}.get(family, 1) }; at most 1.05"
        yield row(f"{name}, {family}: times fewer FLOPs, and peak memory, against the speed-ups off", figures, target)


def _calls_of_each_decode_step(side: str, recipe: Recipe) -> float:
    with _run(side, recipe, qwen) as run, python_calls() as count:
        marks = dict[int, list[int]]()
        run.at_each_token = lambda: marks.setdefault(len(run.completions), []).append(count[0])
        run.train()
    return statistics.mean(later - earlier for each in marks.values() for earlier, later in itertools.pairwise(each))


def _reads_of_each_step(side: str, recipe: Recipe) -> tuple[float, float]:
    with _run(side, recipe, qwen) as run, HostReads() as reads:
        run.train()
    return reads.own / run.trainer.args.max_steps, reads.total / run.trainer.args.max_steps


def on_the_host() -> Iterator[Row]:
    torch.set_num_threads(1)
    for name, recipe in RECIPES.items():
        off, on = (_calls_of_each_decode_step(side, recipe) for side in ("patched", "speed-ups"))
        yield row(
            f"`{name}`, Qwen2.5-VL: Python calls of a decode step, speed-ups on over off", on / off, "at most 1.03"
        )
        (_, off), (own, on) = (_reads_of_each_step(side, recipe) for side in ("patched", "speed-ups"))
        what = "The same: an optimizer step's host reads by the speed-ups, and the change in all of its reads"
        yield row(what, f"{own:g}; {on - off:+g}", "at most 10")


def real_model() -> Iterator[Row]:
    recipe = replace(RECIPES["trl"], prompts=((256, 20),), completions=(128, 0.45, 512), sizes=(8, 2, 4), tied=())
    recipe, sides = replace(recipe, has_trls_adapters=True), ("stock", "speed-ups")
    turns = [{side: _timed(side, recipe, smolvlm.load, 1) for side in order} for order in (sides, sides[::-1])]
    what = "SmolVLM-256M, TRL's LoRA with its dropout, one tile, a group of 8, about 128 tokens, micro-batches of 2"
    times = [turn["speed-ups"]["seconds"] / turn["stock"]["seconds"] for turn in turns]
    yield row(f"{what}: time over stock's", _with_its_spread(times), "at most 0.4")
    ours = turns[-1]["speed-ups"]
    yield row("The same: decoding's share of the faster step", ours["decoding"] / ours["seconds"])


def three_ways(name: str) -> tuple[str, dict[str, dict[str, float]]]:
    """Returns what was measured, and a recipe's seconds and peak bytes on stock, patched and with the speed-ups."""
    recipe, sides = RECIPES[name], ("stock", "patched", "speed-ups")
    if Hardware.device == "cpu":
        recipe = replace(recipe, completions=(32, 0.2, 64))
        figures = {side: _timed(side, recipe, qwen) | {"bytes": counted(side, recipe, qwen)["bytes"]} for side in sides}
        return "Two layers of Qwen2.5-VL, with short completions", figures
    _timed("speed-ups", recipe, recipes.three_billion_weights, _DIVISOR, bf16=True)  # it warms the kernels up
    figures = {side: _timed(side, recipe, recipes.three_billion_weights, 1, bf16=True) for side in sides}
    return "Qwen2.5-VL-3B's sizes", figures
