"""The grid of docs/recipes.md: two ranks, one with no image; default checkpointing; a reference model."""

import itertools

import pytest

pytest.importorskip("trl")

import fsdp
import zero
from stacks import needs

import vlfix
from matrix import mixed_ranks
from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING

SAMPLE = {("DDP", True, False), ("ZeRO-3", True, False), ("FSDP1", False, True), ("FSDP2", True, True)}
GRID = itertools.product(("DDP", "ZeRO-2", "ZeRO-3", "FSDP1", "FSDP2"), (False, True), (False, True))


def arguments(recipe, in_bf16):
    own = {"bf16": in_bf16, "gradient_checkpointing_kwargs": None, "use_cpu": recipe == "DDP"}
    if recipe.startswith("ZeRO"):
        return own | {"deepspeed": zero.config(int(recipe[-1]), in_bf16) | {"train_micro_batch_size_per_gpu": "auto"}}
    return own | (fsdp.arguments(int(recipe[-1])) if recipe.startswith("FSDP") else {})


@needs(trl=">=0.24")
@pytest.mark.parametrize(
    ("recipe", "is_lora", "in_bf16"),
    [pytest.param(*cell, marks=() if cell in SAMPLE else pytest.mark.slow) for cell in GRID],
)
def test_the_step_is_that_of_one_sample_at_a_time(patched, recipe, is_lora, in_bf16):
    options = {"is_lora": is_lora, "has_reference": True, "in_bf16": in_bf16}
    error = mixed_ranks.step_error(
        "images", lambda _: None, mixed_ranks.whole_weights, lambda: arguments(recipe, in_bf16), **options
    )
    assert error < (MOST_TIMES_THE_ROUNDING if in_bf16 else 1e-3)


@needs(trl=">=0.24")
def test_zero_3_with_adapters_when_told_not_to_be_reentrant(patched):
    def settings():
        return arguments("ZeRO-3", False) | {"gradient_checkpointing_kwargs": {"use_reentrant": False}}

    assert mixed_ranks.step_error("images", lambda _: None, mixed_ranks.whole_weights, settings, is_lora=True) < 1e-3


@needs(trl=">=0.24")
def test_zero_3_with_speed_ups():
    vlfix.apply(strict=True, speedups=True)

    def settings():
        return arguments("ZeRO-3", False)

    assert mixed_ranks.step_error("images", id, mixed_ranks.whole_weights, settings, has_reference=True) < 1e-5
