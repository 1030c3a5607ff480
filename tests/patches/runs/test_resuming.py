"""Train, save, resume and train again equals the run that never stopped."""

import functools
import hashlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from stacks import needs, slow_before_5

pytest.importorskip("trl")

import vlfix
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.resuming import resume_error, trainer_in, weights
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.written import saved_model

pytestmark = needs(trl=">=0.20")
RUN = {"max_steps": 3, "save_steps": 1, "shuffle_dataset": True, "gradient_checkpointing": True}


def in_shards(folder):
    trainer = trainer_in(folder, "qwen2_5_vl", **RUN)
    trainer.model.save_pretrained = functools.partial(trainer.model.save_pretrained, max_shard_size="40KB")
    return trainer


@pytest.mark.parametrize(("adapter", "step"), [("", 2), ("new", 1), ("given", 2)])
@slow_before_5
def test_resuming(patched, adapter, step):
    assert resume_error(lambda folder: trainer_in(folder, "qwen2_5_vl", adapter, beta=0.04, **RUN), step) == 0


def test_sharded_files(patched):
    assert resume_error(in_shards, 1) == 0


def resumed_on_a_rank(folder, _rank):
    sharding.allow_loading_onto_a_rank()
    make = functools.partial(trainer_in, folder, "qwen2_5_vl", use_cpu=True, per_device_train_batch_size=2, **RUN)
    whole = make()
    whole.train()
    torch.distributed.barrier()
    resumed = make(save_strategy="no")
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
    return weights(resumed.model).equal(weights(whole.model))


@slow_before_5
def test_two_ranks(patched, tmp_path):
    saved_model("qwen2_5_vl")  # before the ranks start: on transformers 5, only the first would write it
    assert on_two_ranks(functools.partial(resumed_on_a_rank, str(tmp_path))) == [True, True]


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).iterdir()}


def test_a_stock_checkpoint_resumes_and_is_left_as_it_was(tmp_path):
    (first := trainer_in(str(tmp_path), "qwen2_5_vl", save_steps=1)).train()
    before = digests(tmp_path / "checkpoint-1")
    vlfix.apply(strict=True)
    resumed = trainer_in(str(tmp_path), "qwen2_5_vl", save_strategy="no")
    resumed._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
    assert weights(resumed.model).equal(weights(first.model)) and digests(tmp_path / "checkpoint-1") == before


@slow_before_5
def test_the_best_model_is_loaded_and_saved_for_stock(patched, tmp_path):
    own = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4, "load_best_model_at_end": True}
    trainer = trainer_in(str(tmp_path), "qwen2_5_vl", metric_for_best_model="earliest", **RUN | own)
    evaluate = trainer.evaluate
    trainer.evaluate = lambda **more: evaluate(**more) | {"eval_earliest": -trainer.state.global_step}
    trainer.train()
    trainer.save_model(tmp_path / "last")
    vlfix.undo()
    best, last, saved = (
        type(trainer.model).from_pretrained(tmp_path / name) for name in ("checkpoint-1", "checkpoint-3", "last")
    )
    assert weights(saved).equal(weights(best)) and not weights(saved).equal(weights(last))


@pytest.mark.parametrize(("adapter", "file", "word"), [("", "model", "lm_head"), ("new", "adapter_model", "layers.1")])
def test_weights_that_are_not_there_are_named(patched, tmp_path, adapter, file, word):
    trainer_in(str(tmp_path), "qwen2_5_vl", adapter, save_steps=1).train()
    path = tmp_path / "checkpoint-1" / f"{file}.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if word not in key}, path, {"format": "pt"})
    resumed = trainer_in(str(tmp_path), "qwen2_5_vl", adapter, max_steps=2)
    with pytest.raises(ValueError, match=f"unloaded: .*{word}"):
        resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 0


@slow_before_5
def test_a_checkpoint_between_two_steps_of_one_rollout_gets_a_warning(patched, tmp_path):
    make = functools.partial(trainer_in, str(tmp_path), "llava", "new", num_iterations=2, save_steps=1)
    make().train()
    with pytest.warns(vlfix.VlfixWarning, match="a multiple of 2"):
        make(max_steps=2).train(resume_from_checkpoint=True)
