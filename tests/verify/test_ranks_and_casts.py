"""Two faults that leave every log-prob right: gradients that differ between ranks, and casts that are cut off."""

import functools

import pytest
from stacks import has, needs

import vlfix
from vlfix._lab.ranks import on_two_ranks
from vlfix.patches.runs.detached_casts_probe import cases as cases_of_casts
from vlfix.patches.runs.detached_casts_probe import trainer_with_a_look_first

SAMPLING = {"is_steered": False, "generation_kwargs": {"suppress_tokens": list(range(3, 16))}}


def ranks_check(_rank):
    """The tower's last layer is unused, and DDP does not look for such weights."""
    import ranks

    from vlfix._lab.models import build

    model = build("llava")
    model.config.vision_feature_layer = -2
    before = ranks.flat(model.parameters())
    trainer = ranks.trainer_for("llava", "all", model=model, ddp_find_unused_parameters=False, **SAMPLING)
    verification = vlfix.verify(trainer)
    try:
        trainer.train()
    except vlfix.VerificationError as error:
        assert ranks.flat(model.parameters()).equal(before)
        return verification["ranks"].verdict, str(error)
    return verification["ranks"].verdict, ""


@needs(trl=">=0.20")
def test_copies_of_a_gradient_that_differ_stop_every_rank():
    vlfix.apply(skip=["unused-tower"])
    for verdict, message in on_two_ranks(ranks_check):
        assert verdict == "failed" and "different gradients" in message and "unused-tower" in message


@needs(trl=">=0.20")
def test_copies_that_agree_pass(patched):
    assert on_two_ranks(ranks_check) == [("passed", "")] * 2


@functools.cache
def torch_keeps_detached_casts():
    return next(cases_of_casts()).measure() > 0.1


@pytest.mark.parametrize("is_mended", [False, True])
def test_detached_casts_stop_the_run_unless_they_are_mended(is_mended, tmp_path):
    is_wrong = torch_keeps_detached_casts() and not is_mended
    assert is_wrong or is_mended or has(torch=">=2.10")
    vlfix.apply(skip=[] if is_mended else ["detached-casts"])
    verification = vlfix.verify(trainer := trainer_with_a_look_first("llava", str(tmp_path)), on_failure="warn")
    trainer.train()
    check = verification["gradients"]
    assert (check.verdict, "same autocast block" in check.detail) == ("failed" if is_wrong else "passed", is_wrong)
