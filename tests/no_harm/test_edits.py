"""Code that keeps, rebuilds or changes a batch, at each point where it can reach one. On one rank and on two."""

import dataclasses
import functools
import itertools

import pytest
from stacks import has, needs

from vlfix._lab.verdicts import REFUSED, RIGHT

if not has(trl=">=0.20"):
    pytest.skip("needs a GRPOTrainer that takes images", allow_module_level=True)

from both_sides import PLANS, assert_no_harm, steps_of, verdicts
from edits import CHANGING, HABITS, KEEPING, POINTS
from sampling import sampled

import vlfix
from vlfix._lab.case import TOLERANCE
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import Judged, attempted
from vlfix._lab.steps.plan import Plan

NAMES = [name for name in PLANS if name not in ("llava", "gemma3")]


def subclass_for(what, point=None):
    return HABITS[what] if point is None else functools.partial(POINTS[point], (KEEPING | CHANGING)[what])


def check_a_right_subclass(name, subclass):
    plan = dataclasses.replace(PLANS[name], subclass=subclass)
    case = verdicts(plan, steps_of(plan))
    assert_no_harm(case)
    assert case["patched"] == RIGHT, case


KEPT = itertools.product(KEEPING, POINTS, NAMES)


@pytest.mark.parametrize(("what", "point", "name"), sampled(KEPT, 3, always=[("padded rows", "rollout", "mllama")]))
def test_a_batch_that_keeps_its_meaning_trains_right(what, point, name):
    check_a_right_subclass(name, subclass_for(what, point))


TOLD = [(what, "mllama") for what in ("resample", "worker thread", "reward draws")]


@pytest.mark.parametrize(("what", "name"), sampled(itertools.product(HABITS, NAMES), 1, always=TOLD))
def test_a_habit_trains_right(what, name):
    check_a_right_subclass(name, subclass_for(what))


@functools.cache
def plain_step(name):
    stock, patched = steps_of(PLANS[name])
    return verdicts(PLANS[name], (stock, patched))["stock"] == RIGHT, patched


def same_bits(one, other):
    return one.keys() == other.keys() and all(value.equal(other[name]) for name, value in one.items())


CHANGED = itertools.product(CHANGING, POINTS, NAMES)
TOLD = [("mask", "loss", "mllama"), ("mask", "loss", "onevision")]


@pytest.mark.parametrize(("what", "point", "name"), sampled(CHANGED, 2, always=TOLD))
def test_changed_pixels_are_honoured_or_refused(what, point, name):
    is_right_on_stock, plain = plain_step(name)
    stock, patched = steps_of(dataclasses.replace(PLANS[name], subclass=subclass_for(what, point)))
    if is_right_on_stock:
        assert same_bits(stock.gradient, patched.gradient)
    if isinstance(patched, Judged):
        assert patched.verdict == REFUSED and "`pixel_values` are not pixels" in patched.detail
    else:
        assert gradient_gap(patched.gradient, plain.gradient) > TOLERANCE


def gradient_on_a_rank(family, rows, what, point, _rank):
    subclass = subclass_for(what, point) if what else None
    step = attempted(
        Plan(family, rows.split(), subclass=subclass, settings={"ddp_find_unused_parameters": family != "qwen2_5_vl"})
    )
    return step if isinstance(step, Judged) else {name: value.numpy() for name, value in step.gradient.items()}


def gradients_on_two_ranks(*arguments):
    import torch

    found = on_two_ranks(functools.partial(gradient_on_a_rank, *arguments), patience=60)
    assert not any(isinstance(own, Judged) for own in found), found
    return {name: torch.from_numpy(value) for name, value in found[0].items()}


ON_RANKS = [(what, None) for what in HABITS if what != "worker thread"] + list(itertools.product(KEEPING, ["rollout"]))
BLIND = [("pass without images", None)]


@needs(trl=">=0.24")
@pytest.mark.parametrize(("what", "point"), sampled([*ON_RANKS, *itertools.product(CHANGING, ["loss"])], 0, BLIND))
def test_two_ranks_keep_stocks_bits(what, point):
    arguments = ("qwen2_5_vl", "s w t s", what, point)
    stock = gradients_on_two_ranks(*arguments)
    vlfix.apply(strict=True)
    assert same_bits(stock, gradients_on_two_ranks(*arguments))


@needs(trl=">=0.24")
@pytest.mark.parametrize(("what", "point"), sampled(ON_RANKS, 0, BLIND))
@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("llava_onevision", marks=pytest.mark.slow)])
def test_two_ranks_with_text_only_rows_train_as_the_plain_class(patched, family, what, point):
    """`test_ranks.py` compares the plain class with one sample at a time."""
    edited, plain = (gradients_on_two_ranks(family, "sw t - s", *own) for own in ((what, point), (None, None)))
    assert gradient_gap(edited, plain) < TOLERANCE
