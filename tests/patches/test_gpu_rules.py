"""Steps under a GPU's rules: a sample of the census's, and the calls near them that the fixes must leave alone."""

from dataclasses import replace

import pytest

pytest.importorskip("trl")

import torch
from sampling import sampled
from stacks import has, needs

import vlfix
from matrix.kinds.gpu_rules import IN_ONE_MICRO_BATCH, PLAINEST, RULES, with_every_expert
from matrix.kinds.steps import under_rules
from vlfix._engine import disabled
from vlfix._lab import doctor
from vlfix._lab.case import TOLERANCE
from vlfix._lab.shrinking import architectures
from vlfix._lab.stand_ins.flash import NAMES
from vlfix._lab.steps.alone import checked_reference
from vlfix._lab.steps.conditions import on_cards, with_flash
from vlfix._lab.steps.judge import compare, judge
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING, times_the_rounding
from vlfix._lab.verdicts import RIGHT
from vlfix.patches.images.flash_padding_probe import kernel_error
from vlfix.patches.rollouts.flash_window_probe import window_error

pytestmark = needs(trl=">=0.20")
FAMILIES = [name for name in ("llava", "qwen2_5_vl", "idefics3", "qwen3_vl") if name in architectures()]
EACH_RULE_ONCE = [(FAMILIES[place % len(FAMILIES)], rule) for place, rule in enumerate(RULES)]


@pytest.mark.parametrize(("family", "rule"), sampled([(f, r) for f in FAMILIES for r in RULES], 0, EACH_RULE_ONCE))
def test_a_step_is_right_and_verify_lets_it_pass(family, rule):
    with doctor.test_bench():
        *_, cell = under_rules(family, {rule: None if has(trl=">=0.24") else PLAINEST})
    assert cell.verdict == RIGHT and "verify" not in cell.facts, cell


def test_the_judge_of_half_precision_fails_a_rollout_that_misses_its_image(patched):
    plan = Plan("llava", ["s", "w"], precision="bf16")

    def dim_the_images(trainer):
        projector = trainer.model.model.multi_modal_projector
        projector.register_forward_hook(lambda _, __, output: output * torch.is_grad_enabled())

    assert times_the_rounding(plan, take_step(plan, dim_the_images), checked_reference(plan)) > MOST_TIMES_THE_ROUNDING


@needs(transformers=">=4.56")
@pytest.mark.parametrize("name", sampled([(name,) for name in NAMES], 2))
def test_the_speed_ups_act_under_each_name_of_flash_attention(name):
    vlfix.apply(strict=True, speedups=True)
    assert judge(with_flash(Plan("qwen2_5_vl", ["s", "w"], settings=IN_ONE_MICRO_BATCH), name)).worst < TOLERANCE
    assert disabled.reasons == {} and all(vlfix.status()[f"shared-{part}"].acted for part in ("prefill", "prompt"))


LORA = Plan("llava", ["s", "s"], is_lora=True)


@pytest.mark.parametrize(
    "plan",
    [with_flash(replace(LORA, precision="bf16")), replace(LORA, precision="autocast"), on_cards(LORA, "one GPU")],
    ids=["flash with bf16 weights", "sdpa under autocast", "one GPU"],
)
def test_a_nearby_step_keeps_its_bits(plan):
    stock = take_step(plan)
    vlfix.apply(only=["flash-precision", "head-device", "flash-masks"], strict=True)
    patched = take_step(plan)
    for part in ("rollout", "loss", "gradient"):
        assert all(value.equal(getattr(patched, part)[key]) for key, value in getattr(stock, part).items())
    assert not any(fault.acted for fault in vlfix.status())


def test_flash_attention_in_fp32_with_no_mixed_precision_is_still_stocks_error(patched):
    plan = replace(with_flash(replace(LORA, precision="autocast")), precision="fp32")
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        take_step(plan)


@needs(trl=">=1.18")
def test_a_split_model_whose_trainer_was_built_before_apply():
    plan = on_cards(Plan("qwen2_5_vl", ["s", "s"]), "2 or 4 GPUs")

    seen = take_step(plan, lambda _: vlfix.apply(strict=True))
    assert compare(plan, seen, checked_reference(plan)).worst < TOLERANCE


@needs(transformers=">=4.53")
def test_a_row_inside_its_window_and_a_tower_under_flash_attn_2_are_left_alone():
    vlfix.apply(only=["flash-window", "flash-padding"], strict=True)
    assert max(window_error("mistral", length=4), kernel_error("idefics2", NAMES[0])) < TOLERANCE
    assert not any(fault.acted for fault in vlfix.status())


@needs(transformers=">=5.27", trl=">=1.20")
def test_every_expert_is_chosen_in_the_model_that_qlora_loads(patched):
    pytest.importorskip("bitsandbytes")
    plan = with_every_expert(RULES["QLoRA"].plan("minimax_m3_vl"))
    assert times_the_rounding(plan, take_step(plan), checked_reference(plan)) < MOST_TIMES_THE_ROUNDING
