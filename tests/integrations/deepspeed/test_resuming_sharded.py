"""A run on two ranks that is saved and resumed, against the run that never stopped."""

import functools

import pytest

pytest.importorskip("trl")

import torch
from sampling import sampled
from stacks import needs

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.resuming import trainer_in
from vlfix._lab.stand_ins.sharding import arguments
from vlfix._lab.steps.mixed_ranks import whole_weights
from vlfix._lab.steps.rounding import flat
from vlfix._lab.steps.written import dataset, saved_model

GRID = [(recipe, adapter) for recipe in ("zero2", "zero3", "fsdp1", "fsdp2") for adapter in ("", "new")]


def weights_after(folder, recipe, adapter, checkpoint, _rank):
    settings = arguments(recipe) | {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 2}
    trainer = trainer_in(folder, "qwen2_5_vl", adapter, gradient_checkpointing=True, **settings)
    before = flat(trainer.model.parameters()).tolist()
    trainer.train(resume_from_checkpoint=checkpoint)
    return before, flat(whole_weights(trainer).values()).tolist()


def resume_error(recipe, adapter, folder):
    saved_model("qwen2_5_vl")  # before the ranks start, which would both write it
    run = functools.partial(weights_after, str(folder), recipe, adapter)
    start, whole = map(torch.tensor, on_two_ranks(functools.partial(run, None))[0])
    resumed = torch.tensor(on_two_ranks(functools.partial(run, f"{folder}/checkpoint-1"))[0][1])
    return relative_gap(resumed - start, whole - start)


@needs(trl=">=1.0")
@pytest.mark.parametrize(
    ("recipe", "adapter"), sampled(GRID, 0, always=[("zero3", "new"), ("fsdp1", "new"), ("fsdp2", "")])
)
def test_a_resumed_run_ends_with_the_same_weights(patched, recipe, adapter, tmp_path):
    assert resume_error(recipe, adapter, tmp_path) < 1e-4


@needs(trl=">=1.20")
@pytest.mark.slow
def test_stock_resumes_fsdp1_with_the_adapters_first_weights(tmp_path):
    vlfix.apply(skip=["resume-weights"])
    assert resume_error("fsdp1", "new", tmp_path) > 0.1


def after_text_and_then_images(folder, saves_shards, checkpoint, _rank):
    settings = arguments("fsdp2", saves_shards=saves_shards) | {"max_steps": 2, "save_steps": 1}
    trainer = trainer_in(folder, "qwen2_5_vl", per_device_train_batch_size=2, **settings)
    trainer.train_dataset = dataset((0, 0, 1, 1))
    before = flat(trainer.model.parameters())
    trainer.train(resume_from_checkpoint=checkpoint)
    return (flat(whole_weights(trainer).values()) - before).tolist()


@needs(trl=">=1.21")
@pytest.mark.parametrize("saves_shards", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_weight_whose_first_gradient_comes_after_the_resume_takes_adams_first_step(patched, saves_shards, tmp_path):
    saved_model("qwen2_5_vl")
    run = functools.partial(after_text_and_then_images, str(tmp_path), saves_shards)
    whole, resumed = (on_two_ranks(functools.partial(run, start))[0] for start in (None, f"{tmp_path}/checkpoint-1"))
    assert relative_gap(torch.tensor(resumed), torch.tensor(whole)) < 1e-4
