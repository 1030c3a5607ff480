"""GRPO on two ranks, against one process that is given the same completions."""

import torch

from vlfix.probes._case import relative_gap
from vlfix.probes._training import Watched, dataset

# Rank 0's rollouts end first. In the last two, a rank has no image in a micro-batch, or none at all.
IMAGE_COUNTS = {"all": (1, 1, 1, 1), "some": (1, 1, 2, 0), "none": (1, 1, 0, 0)}


def trainer_for(family, images, ranks=2, **own):
    """One step of plain SGD at rate 1, so that a weight's change is its gradient however it is sharded."""
    settings = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "loss_type": "grpo"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8 // ranks}
    settings |= {"gradient_checkpointing": ranks > 1, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    trainer = Watched(family, dataset(IMAGE_COUNTS[images]), **settings | own)
    trainer.remove_callback(trainer.recorder)
    return trainer


def flat(weights):
    return torch.cat([weight.detach().flatten().float() for weight in weights])


def assert_same_step(family, images, weights_of_ranks):
    trainer = trainer_for(family, images, ranks=1)
    before = flat(trainer.model.parameters())
    right = flat(trainer.run().model.parameters()) - before
    assert right.norm() > 0.01
    for weights in weights_of_ranks:
        assert relative_gap(torch.tensor(weights) - before, right) < 1e-4
