"""GRPO on two ranks, against one process that is given the same completions."""

import pytest
import torch

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.models import build
from vlfix._lab.steps.written import WrittenStep, dataset

# Rank 0's rollouts end first. In the last two, a rank has no image in a micro-batch, or none at all.
IMAGE_COUNTS = {"all": (1, 1, 1, 1), "some": (1, 1, 2, 0), "none": (1, 1, 0, 0)}


def trainer_for(family, images, ranks=2, **own):
    """One step of plain SGD at rate 1, so that a weight's change is its gradient however it is sharded."""
    settings = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "loss_type": "grpo"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8 // ranks}
    settings |= {"gradient_checkpointing": ranks > 1, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    step = WrittenStep(family, dataset(IMAGE_COUNTS[images]), **settings | own)
    step.trainer.remove_callback(step)  # sharded gradients make no vector
    return step.trainer


def flat(weights):
    return torch.cat([weight.detach().flatten().float() for weight in weights])


def assert_same_step(family, images, weights_of_ranks):
    trainer = trainer_for(family, images, ranks=1)
    before = flat(trainer.model.parameters())
    trainer.train()
    right = flat(trainer.model.parameters()) - before
    assert right.norm() > 0.01
    for weights in weights_of_ranks:
        assert relative_gap(torch.tensor(weights) - before, right) < 1e-4


def two_llava_steps(images, reentrant, **own):
    """The tower's last layer is unused, so `verify` has to tell it from a layer that is cut off."""
    model = build("llava")
    model.config.vision_feature_layer = -2
    settings = {"max_steps": 2, "learning_rate": 0.1, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    return trainer_for(
        "llava", images, is_steered=False, model=model, ddp_find_unused_parameters=True, **settings | own
    )


def assert_verify_changed_nothing(plain, checked):
    assert checked[0][0] == plain[0][0]
    assert checked[0][1] == checked[1][1]
    assert {checked[0][1][name].verdict for name in ("rollout", "image", "gradients", "rotary")} == {"passed"}


# Each is an edit of a module's output, and the words that the error must hold.
PLANTED = {
    "blind": ("multi_modal_projector", lambda output: output * 0, "The image does not reach"),
    "detached": ("multi_modal_projector", lambda output: output.detach(), "No gradient reaches"),
    "replay": (
        "language_model.layers.0.input_layernorm",
        lambda output: output * (1 + (torch._C._current_graph_task_id() >= 0)),
        "replay differs",
    ),
}


def plant(trainer, fault):
    name, edit, _ = PLANTED[fault]
    trainer.model.model.get_submodule(name).register_forward_hook(lambda _, __, output: edit(output))


def verification_error(trainer):
    vlfix.verify(trainer)
    with pytest.raises(vlfix.VerificationError) as error:
        trainer.train()
    return str(error.value)
