"""TRL finds the loss's pictures in the dataset's columns, or in its own encoding of the prompts.

With a `rollout_func`, and on releases that read only the columns, a picture inside a message is in neither.
"""

from vlfix._engine.records import Fault
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import BATCHED, names_in_the_rollout
from vlfix._seams.trainers.own_route import own_route
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.rows import images_of


def has_pictures_that_trl_misses(rollout: Rollout) -> bool:
    trainer = rollout.trainer
    inline = sum(len(sample.media("image")) for sample in rollout.samples) - sum(
        len(images_of(r)) for r in rollout.rows
    )
    if inline <= 0:
        return False
    return getattr(trainer, "rollout_func", None) is not None or "tool_images" not in names_in_the_rollout(trainer)


FAULT = Fault(
    id="inline-pictures",
    kind="wrong",
    trigger="Putting pictures inside a prompt's messages, with a rollout_func or an older TRL.",
    effect="The rollout sees the pictures inside a prompt, and the loss does not.",
    remedy="The model's inputs come from its own processor, for the whole prompt.",
    affects={"trl": ">=0.25"},
    harms=Subject.sees_pictures,
    stock_runs=(),
    requires=["skipped-batches"],
    trainers=BATCHED,
    fixes=own_route(has_pictures_that_trl_misses, order=2),
)
