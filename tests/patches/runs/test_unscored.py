"""Advantages where some completions have no reward, against those of the scored ones worked out by hand."""

import statistics

import pytest

pytest.importorskip("trl")

from stacks import has, needs

import vlfix
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step

pytestmark = needs(trl=">=0.20")
REWARDS = [None, -1.0, -2.0, -6.0]
SIZES = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}


def advantages(rewards, trainer="GRPO", subclass=None, **settings):
    def reward_with(made):
        made.reward_funcs = [lambda **_: rewards]

    plan = Plan("llava", ["s"], trainer, settings=SIZES | settings, subclass=subclass)
    return list(take_step(plan, reward_with).advantages.values())


def test_grpo_without_scaling(patched):
    scaling = "none" if has(trl=">=0.22") else False
    assert advantages(REWARDS, scale_rewards=scaling) == pytest.approx([0, 2, 1, -3])


@needs(trl=">=0.24")
def test_rloo_leaves_one_out_among_the_scored(patched):
    right = [0] + [own - statistics.mean(other for other in REWARDS[1:] if other != own) for own in REWARDS[1:]]
    assert advantages(REWARDS, "RLOO") == pytest.approx(right)


def test_a_lone_score_gives_no_advantage(patched):
    assert advantages([None, None, 3.0, None]) == [0] * 4


@needs(trl=">=0.22")
def test_a_subclass_that_fills_the_gaps_keeps_its_bits():
    def filling(base):
        class Filling(base):
            def _calculate_rewards(self, *args, **kwargs):
                return super()._calculate_rewards(*args, **kwargs).nan_to_num(-9)

        return Filling

    stock = advantages(REWARDS, subclass=filling)
    vlfix.apply(strict=True)
    assert advantages(REWARDS, subclass=filling) == stock and stock[0] < 0
