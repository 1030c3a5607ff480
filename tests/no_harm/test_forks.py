"""Trainers with their own copies of TRL's methods. The methods are read from the fixes, so a new fix is covered."""

import dataclasses
import functools
import itertools
import random
import sys

import pytest
from stacks import has, needs

from vlfix._lab.verdicts import RIGHT

if not has(trl=">=0.20"):
    pytest.skip("needs a GRPOTrainer that takes images", allow_module_level=True)

import trl
from both_sides import PLANS, assert_no_harm, steps_of, verdicts
from sampling import sampled

import vlfix
from matrix.forks import rebuilt, with_copies, wrapped_methods
from vlfix._lab.case import TOLERANCE, gap
from vlfix._lab.families.parts import EOS
from vlfix._lab.steps.written import WrittenStep, script

METHODS = wrapped_methods(trl.GRPOTrainer)
PAIRS = random.Random(0).sample(list(itertools.combinations(METHODS, 2)), 8)
SCORING, ROLLOUT = "_get_per_token_logps_and_entropies", "_generate_and_score_completions"
# Without these, no fix knows that a rollout has begun, or what its prompts hold.
STARTS_OF_THE_ROUTE = {ROLLOUT, "_generate"}
OF_SAMPLING = [("_generate_single_turn", "video")] if has(trl=">=1.21") else []


def test_the_methods_are_found():
    assert {SCORING, ROLLOUT, "_prepare_inputs", "_load_from_checkpoint"} <= set(METHODS)


def test_a_copy_goes_round_the_fixes(patched):
    fork = with_copies([ROLLOUT], trl.GRPOTrainer)
    assert hasattr(getattr(trl.GRPOTrainer, ROLLOUT), "__vlfix__") and not hasattr(getattr(fork, ROLLOUT), "__vlfix__")


def check_copies(methods, name, first_line=""):
    plan = dataclasses.replace(PLANS[name], subclass=functools.partial(with_copies, methods, first_line=first_line))
    case = verdicts(plan, steps_of(plan))
    assert_no_harm(case)
    return case


@pytest.mark.parametrize(
    ("method", "name"),
    sampled(itertools.product(METHODS, PLANS), 5, always=[(SCORING, "mllama"), (ROLLOUT, "qwen"), *OF_SAMPLING]),
)
def test_one_method(method, name):
    case = check_copies([method], name)
    if name in ("mllama", "mixed tiles", "video") and method not in STARTS_OF_THE_ROUTE:
        assert case["patched"] == RIGHT, case


@needs(trl=">=1.21")
@pytest.mark.parametrize("name", sampled([("video",), ("mllama",), ("mixed tiles",)], 0, always=[("video",)]))
def test_a_sampling_method_that_edits_its_images(name):
    edit = "images = [row and [image.convert('RGB') for image in row] for row in images]"
    assert check_copies(["_generate_single_turn"], name, edit)["patched"] == RIGHT


@pytest.mark.parametrize(("pair", "name"), sampled(itertools.product(PAIRS, list(PLANS)[::2]), 2), ids=str)
def test_two_methods(pair, name):
    check_copies(pair, name)


TRAINERS = ["GRPO", *["RLOO"] * has(trl=">=0.24")]
WHOLE = itertools.product(TRAINERS, ["before", "after"], list(PLANS)[::2])


@pytest.mark.parametrize(("trainer", "when", "name"), sampled(WHOLE, 1, always=[(TRAINERS[-1], "after", "qwen")]))
def test_the_whole_class_under_trls_name(trainer, when, name, monkeypatch):
    """As with Unsloth, where `apply()` may come before or after the import that rewrites the trainers."""
    original = getattr(trl, f"{trainer}Trainer")
    copy = rebuilt(original)

    def apply():
        if when == "before":
            vlfix.apply(strict=True)
        monkeypatch.setattr(sys.modules[original.__module__], original.__name__, copy)
        if when == "after":
            vlfix.apply(strict=True)

    plan = dataclasses.replace(PLANS[name], trainer=trainer, subclass=lambda _: copy)
    assert_no_harm(verdicts(plan, steps_of(plan, apply=apply)))


@needs(trl="<1.14.2")
@pytest.mark.parametrize("method", sampled([(name,) for name in METHODS], 1, always=[(SCORING,)]))
def test_the_ids_stay_those_that_were_sampled(patched, method):
    """The last completion's last letter is another stop token."""
    sampled_ids, rewarded = script(7), []

    def reward(completion_ids, **_):
        rewarded.extend(completion_ids)
        return [float(len(ids)) for ids in completion_ids]

    fork = functools.partial(with_copies, [method])
    step = WrittenStep("llava", subclass=fork, stops=(EOS, sampled_ids[-2]), beta=0.1, reward=reward).run()
    found = step.batch["completion_ids"][-1][step.batch["completion_mask"][-1].bool()].tolist()
    assert found == list(map(int, rewarded[-1])) == sampled_ids[:-1]
    assert gap(step.seen.reference[7][: len(found)], step.reference().logps_of(3, found)) < TOLERANCE
