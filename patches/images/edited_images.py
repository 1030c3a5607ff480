"""From TRL 1.21 a batch holds its images themselves, and encodes them only when its loss is due.

Where those are the very images that the rewards are given, as in RLOO, a reward that draws on one changes what the
loss sees. The loss now gets a copy from before the rewards, of each image that they have changed.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.samples import sample_of, source_of
from vlfix._seams.trainers.specs import GRPO, RLOO, WITH_IMAGE_LISTS
from vlfix._seams.trainers.state import state_of


def copy_before_the_rewards(call: Call) -> None:
    if (state := state_of(call.instance)).shares_images_with_rewards is False:
        return
    rows = call.get("inputs")
    in_prompts = [source_of(part) for row in rows for part in sample_of(row.get("prompt"), []).media("image")]
    images = [*in_prompts, *(image for row in rows for image in images_of(row))]
    distinct = {id(image): image for image in images if hasattr(image, "tobytes")}  # PIL's and numpy's
    state.images_before_rewards = {key: (image, image.copy()) for key, image in distinct.items()}


def _is_unchanged(image: Any, copy: Any) -> bool:
    try:
        return bool(image.size == copy.size and image.tobytes() == copy.tobytes())
    except ValueError:  # the reward has closed it
        return False


def give_the_loss_the_copies(call: Call, batch: Any) -> object:
    state = state_of(call.instance)
    copies, state.images_before_rewards = state.images_before_rewards, {}
    if not copies or not isinstance(rows := batch.get("images"), list):
        return batch
    shared = copies.keys() & {id(image) for row in rows for image in row or ()}
    state.shares_images_with_rewards = bool(shared or state.shares_images_with_rewards)
    if changed := {key: copies[key][1] for key in shared if not _is_unchanged(*copies[key])}:
        acted(__name__)
        batch["images"] = [row and [changed.get(id(image), image) for image in row] for row in rows]
    return batch


FAULT = Fault(
    id="edited-images",
    kind="wrong",
    trigger="A reward that draws on, shrinks or closes the image that it is given, in RLOO or with a rollout_func.",
    setting="rewards that edit images",
    effect="The loss scores a completion beside the image as a reward has edited it, which the rollout never saw.",
    remedy="The loss gets the image as it was before the rewards.",
    affects={"trl": WITH_IMAGE_LISTS},
    requires=["skipped-batches", "decode-positions", "dropped-inputs"],
    harms=Subject.sees_images,
    stock_runs=(),
    trainers=(GRPO.name, RLOO.name),
    fixes=[
        AtTrainer("rewards", prepare=copy_before_the_rewards, place=places.Rewards.EDITED_IMAGES),
        AtTrainer("rollout", after=give_the_loss_the_copies, place=places.AtRollout.EDITED_IMAGES),
    ],
)
