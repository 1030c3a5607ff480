"""TRL's vision collator makes a label of every token that is not padding, and leaves the placeholders to the model.

Models do not mask them. An image can take most of a row, so most of the loss is then for writing its placeholder.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.placeholders import placeholder_ids
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.offline import collation_of
from vlfix._seams.trainers.specs import SFT


def mask_the_placeholders(call: Call) -> object:
    import torch

    collation = collation_of(call.instance)
    batch: Any = call.run()
    if collation and "labels" in batch:
        labels = batch["labels"]
        is_a_placeholder = torch.isin(
            labels, labels.new_tensor([*placeholder_ids(collation.config, collation.processor)])
        )
        acted(__name__, is_a_placeholder)
        batch["labels"] = labels.masked_fill(is_a_placeholder, -100)
    return batch


FAULT = Fault(
    id="placeholder-labels",
    kind="wrong",
    trigger="Running SFT on whole conversations with media, through TRL's own collator.",
    setting="SFT on whole conversations",
    effect="The model is trained to write the placeholders of its images, videos and sounds.",
    remedy="No placeholder is a label.",
    affects={"trl": ">=0.22"},
    harms=Subject.sees_images,
    stock_runs=(),
    trainers=[SFT.name],
    fixes=[AtTrainer("collation", around=mask_the_placeholders, place=places.Collator.LABELS)],
)
