"""Steps that really sample, with unequal completions and a tied group, on each kind of decoder that shares."""

from dataclasses import replace

import pytest

pytest.importorskip("trl")

import hypothesis
import numpy
import torch
from hypothesis import strategies as st
from stacks import affected, needs, slow_before_5

import vlfix
from matrix.benchmarks.measure import Gauge
from matrix.benchmarks.meters import Flops, HostReads
from matrix.benchmarks.recipes import RECIPES, Recipe, Run, two_layers
from vlfix._engine import disabled
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import architectures
from vlfix.patches.speedups._hand_back import sum_in_place

pytestmark = pytest.mark.skipif(not affected("shared-prompt"), reason="the speed-ups need TRL 0.20")
SHORT = Recipe(((64, 64), (128, 96), (96, 80)), (48, 0.4, 96), (4, 2, 6), tied=(1,), loss_type="dr_grpo")
KINDS = ("qwen3_5", "qwen3_vl_moe", "gemma4", "gemma3", "glm4v", "qwen3_5_moe")
FAMILIES = [family for family in KINDS if family in architectures()]
NOT_REENTRANT = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}


def counted(speedups, family, recipe, **settings):
    vlfix.undo()
    vlfix.apply(strict=True, speedups=speedups)
    run = Run(recipe, *two_layers(family), 8, **NOT_REENTRANT | settings)
    with Flops() as flops, Gauge() as gauge:
        run.train()
    return run.completions, numpy.concatenate(run.gradients), flops.total, gauge.peak


def times_fewer_flops(*args, **settings):
    (tokens, right, flops, peak), (drawn, found, fewer, lower) = (
        counted(on, *args, **settings) for on in (False, True)
    )
    assert drawn == tokens and numpy.linalg.norm(found - right) < 1e-5 * numpy.linalg.norm(right)
    assert lower <= 1.05 * peak
    return flops / fewer


@slow_before_5
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in KINDS[:3] else pytest.mark.slow) for f in FAMILIES]
)
def test_each_kind_of_decoder(family):
    assert times_fewer_flops(family, SHORT) > 1.5
    assert not disabled.reasons.keys() & {"shared-prompt", "shared-prefill", "finished-rows"}


@needs(transformers=">=5", trl=">=1.10")
def test_the_balancing_loss_stays_the_same():
    assert times_fewer_flops("qwen3_vl_moe", replace(SHORT, sizes=(4, 6, 2)), router_aux_loss_coef=1.0) > 1.3
    assert "balanced" in vlfix.status()["zero-advantages"].reason


@pytest.mark.slow
@hypothesis.settings(max_examples=12)
@hypothesis.given(
    family=st.sampled_from(FAMILIES),
    sizes=st.sampled_from([(4, 1, 12), (4, 3, 4), (4, 12, 1), (2, 3, 2), (2, 1, 2), (4, 2, 2)]),
    beta=st.sampled_from([0.0, 0.1]),
    lora=st.sampled_from(["", "[qv]_proj"]),
    reentrant=st.booleans(),
)
def test_it_is_never_worse(family, reentrant, **recipe):
    settings = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert times_fewer_flops(family, replace(SHORT, **recipe), **settings) >= 1


@pytest.mark.skipif(not has_trl(">=1.20"), reason="the figures are the newest stack's")
def test_a_public_recipe_keeps_its_gain_and_its_few_host_reads():
    assert times_fewer_flops("qwen2_5_vl", RECIPES["vlm_r1"]) > 4
    run = Run(RECIPES["vlm_r1"], *two_layers("qwen2_5_vl"), 8)
    with HostReads() as reads:
        run.train()
    assert 0 < reads.own <= 10


def test_two_passes_over_the_same_weights_hold_no_second_copy_of_the_gradients():
    def step(prepare):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(8)))
        model(torch.ones(128)).sum().backward()
        loss = model(model(torch.rand(128))).sum()
        prepare(loss)
        with Gauge() as gauge:
            loss.backward()
        return gauge.peak, torch.cat([weight.grad.flatten() for weight in model.parameters()])

    (held, right), (less, found) = map(step, (id, sum_in_place))
    assert less < held / 3 and torch.allclose(found, right, atol=1e-6)
