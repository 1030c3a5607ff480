import functools

import pytest

pytest.importorskip("trl")

import zero
from ranks import IMAGE_COUNTS, assert_same_step, trainer_for

import vlfix
from matrix import on_device
from vlfix.probes._models import build
from vlfix.probes._ranks import on_two_ranks


def step(family, images, gathers, verifies, rank):
    options = {"model": build(family), "use_cpu": False, "ds3_gather_for_generation": gathers}
    trainer = trainer_for(family, images, deepspeed=zero.config(3), scripted=verifies is None, **options)
    verification = vlfix.verify(trainer) if verifies else None
    trainer.run()
    assert trainer.model_wrapped.zero_optimization_stage() == 3
    return zero.whole_weights(trainer.model), verification


@pytest.mark.parametrize("images", IMAGE_COUNTS)
@pytest.mark.parametrize(("family", "gathers"), [("qwen2_5_vl", False), ("idefics3", True)])
def test_zero_3_takes_the_step_of_one_process(patched, family, gathers, images):
    results = on_two_ranks(functools.partial(step, family, images, gathers, None))
    assert_same_step(family, images, [weights for weights, _ in results])


def test_without_the_fix_an_imageless_rank_leaves_the_other_waiting():
    vlfix.apply(skip=["imageless-rank"])
    with pytest.raises(RuntimeError, match=r"gloo|out of step|disagreement"):
        on_two_ranks(functools.partial(step, "qwen2_5_vl", "some", True, None), seconds=60, patience=10)


def test_verify_changes_nothing_under_zero_3(patched):
    plain, checked = (on_two_ranks(functools.partial(step, "llava", "none", True, flag)) for flag in (False, True))
    assert checked[0][0] == plain[0][0]
    assert {checked[1][1][name].verdict for name in ("rollout", "image", "rotary")} == {"passed"}


def gpu_run(attention, with_deepspeed, rank):
    zero.config(3)
    return on_device.train(attention, False, on_device.ZERO_3 if with_deepspeed else None)


@pytest.mark.parametrize(("attention", "with_deepspeed"), [("flash_attention_2", False), ("sdpa", True)])
def test_the_gpu_runs_work_on_the_cpu(attention, with_deepspeed):
    assert all(
        text.startswith("passed") for text in on_two_ranks(functools.partial(gpu_run, attention, with_deepspeed))
    )
