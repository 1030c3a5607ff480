"""Losses that multiply by the head's weight themselves, and the experts' balancing loss."""

import functools

import pytest
import torch
from heads import with_head
from stacks import needs

pytest.importorskip("trl")

import vlfix
from vlfix._lab.case import TOLERANCE, relative_gap
from vlfix._lab.families import present
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix.patches.runs._heads import measure_head
from vlfix.patches.runs.head_scale_probe import distillation_error


@pytest.mark.parametrize("family", present("llava", "qwen2_5_vl", "gemma3", "gemma4", "cohere2_vision", "llama4"))
def test_the_measured_head_gives_the_models_own_logits(family):
    model, hidden = tiny(family)[0], []
    vars(model.config.get_text_config()).update(final_logit_softcapping=2.0, logit_scale=0.25)
    head = measure_head(model)
    model.get_output_embeddings().register_forward_hook(lambda _, __, output: hidden.append(output))
    assert model(input_ids=torch.tensor([[40, 41]])).logits.allclose(head.applied_to(hidden[0]), atol=1e-6)


@needs(trl=">=1.10")
@pytest.mark.parametrize("family", present("qwen2_5_vl", "gemma4"))
def test_a_head_that_trl_gets_right_keeps_its_bits(family):
    def gradient():
        return take_step(Plan(family, ["s", "s"], "Distillation"), scramble).gradient

    def scramble(trainer):
        trainer.model.get_output_embeddings().weight.data.mul_(0.5)

    vlfix.apply(skip=["head-scale"], strict=True)
    before = gradient()
    vlfix.apply(only=["head-scale"], strict=True)
    assert all(value.equal(before[name]) for name, value in gradient().items())


@needs(trl=">=1.10")
def test_a_head_that_cuts_its_vocabulary(patched):
    with with_head(type(tiny("llava")[0]), lambda logits: logits[..., :-8]):
        assert distillation_error("llava") < TOLERANCE


def balancing_gradient(family, rows, ranks, _rank=0):
    """Equal rewards leave only the balancing loss."""

    def equal_rewards(trainer):
        trainer.reward_funcs = [lambda completions, **_: [0.0] * len(completions)]

    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // ranks}
    plan = Plan(family, rows, settings={"router_aux_loss_coef": 1.0} | sizes)
    found = take_step(plan, equal_rewards).gradient
    return torch.cat([value.flatten() for name, value in found.items() if "router" in name or "gate.weight" in name])


@needs(trl=">=1.20")
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama4"])
def test_a_blank_row_stays_out_of_the_balancing_loss(patched, family):
    """One process has the same micro-batches, and adds no blank row."""
    found = on_two_ranks(functools.partial(balancing_gradient, family, ["s", "-"], 2))[0]
    assert relative_gap(found, balancing_gradient(family, ["s", "-"], 1)) < TOLERANCE
