"""A run on two ranks that is saved and resumed, against the run that never stopped."""

import functools

import pytest

pytest.importorskip("trl")

import torch
from sampling import sampled
from stacks import needs
from test_recipes import arguments

from matrix.mixed_ranks import whole_weights
from vlfix._lab.case import relative_gap
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.resuming import trainer_in
from vlfix._lab.steps.rounding import flat

GRID = [(recipe, adapter) for recipe in ("ZeRO-2", "ZeRO-3", "FSDP1", "FSDP2") for adapter in ("", "new")]


def weights_after(folder, recipe, adapter, checkpoint, _rank):
    settings = arguments(recipe, False) | {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 2}
    trainer = trainer_in(folder, "qwen2_5_vl", adapter, gradient_checkpointing=True, **settings)
    before = flat(trainer.model.parameters()).tolist()
    trainer.train(resume_from_checkpoint=checkpoint)
    return before, flat(whole_weights(trainer).values()).tolist()


@needs(trl=">=1.0")
@pytest.mark.parametrize(
    ("recipe", "adapter"), sampled(GRID, 0, always=[("ZeRO-3", "new"), ("FSDP1", "new"), ("FSDP2", "")])
)
def test_a_resumed_run_ends_with_the_same_weights(patched, recipe, adapter, tmp_path):
    run = functools.partial(weights_after, str(tmp_path), recipe, adapter)
    start, whole = map(torch.tensor, on_two_ranks(functools.partial(run, None))[0])
    resumed = torch.tensor(on_two_ranks(functools.partial(run, f"{tmp_path}/checkpoint-1"))[0][1])
    assert relative_gap(resumed - start, whole - start) < 1e-4
