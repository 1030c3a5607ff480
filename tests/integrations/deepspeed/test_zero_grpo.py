import functools

import pytest

pytest.importorskip("trl")

import ranks
import zero
from ranks import trainer_for

import vlfix
from matrix.on_device import runs
from vlfix._lab.models import build
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.written import saved_model


def step(family, images, gathers, rank):
    options = {"model": build(family), "use_cpu": False, "ds3_gather_for_generation": gathers}
    trainer = trainer_for(family, images, deepspeed=zero.config(3), **options)
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == 3
    return zero.whole_weights(trainer.model)


def test_without_the_fix_an_imageless_rank_leaves_the_other_waiting():
    vlfix.apply(skip=["imageless-rank"])
    with pytest.raises(RuntimeError, match=r"gloo|out of step|disagreement"):
        on_two_ranks(functools.partial(step, "qwen2_5_vl", "some", True), seconds=60, patience=10)


def two_steps(stage, reentrant, verifies, rank):
    trainer = ranks.two_llava_steps("none", reentrant, deepspeed=zero.config(stage), use_cpu=False)
    verification = vlfix.verify(trainer) if verifies else None
    trainer.train()
    assert "step" not in vars(trainer.deepspeed)
    return zero.whole_weights(trainer.model), verification


@pytest.mark.parametrize(
    ("stage", "reentrant"),
    [(3, False), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, False), (3, True)])],
)
def test_verify_changes_nothing(patched, stage, reentrant):
    runs = [on_two_ranks(functools.partial(two_steps, stage, reentrant, verifies)) for verifies in (False, True)]
    ranks.assert_verify_changed_nothing(*runs)


def planted(fault, rank):
    """With no accumulation, DeepSpeed changes the weights inside the call that makes the backward pass."""
    options = {"model": build("llava"), "use_cpu": False, "gradient_accumulation_steps": 1}
    trainer = trainer_for("llava", "all", deepspeed=zero.config(3), is_steered=False, **options)
    before = ranks.flat(trainer.model.parameters()).tolist()
    ranks.plant(trainer, fault)
    message = ranks.verification_error(trainer)
    assert trainer.deepspeed.global_steps == 0 and zero.whole_weights(trainer.model) == before
    return message


@pytest.mark.parametrize("fault", ["detached", "replay"])
@pytest.mark.slow
def test_verify_stops_wrong_gradients_before_a_weight_changes(patched, fault):
    first, second = on_two_ranks(functools.partial(planted, fault))
    assert first == second and ranks.PLANTED[fault][2] in first


def gpu_run(attention, with_deepspeed, rank):
    zero.config(3)
    return runs.verified(attention, "ZeRO-3" if with_deepspeed else "")


@pytest.mark.parametrize(("attention", "with_deepspeed"), [("flash_attention_2", False), ("sdpa", True)])
@pytest.mark.slow
def test_the_gpu_runs_work_on_the_cpu(patched, attention, with_deepspeed):
    saved_model("qwen2_5_vl")  # before the ranks start: on transformers 5, only the first would write it
    assert max(on_two_ranks(functools.partial(gpu_run, attention, with_deepspeed))) < 0.2
