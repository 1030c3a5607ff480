"""TRL deals a batch's pixels out to rows by guessing their layout from their length.

Older releases assume one entry for each row, which breaks LLaVA and Gemma3 as soon as a row has two images or none.
Newer ones assume one for each image whenever the totals happen to agree, which hands Idefics3's rows each other's.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap

from ._pixels import PER_IMAGE, WITH_PIXELS, score_in_chunks, score_whole, shares
from ._trainer import at_scoring

_UTILS = "trl.trainer.utils"


def split_by_owner(call: Call) -> Any:
    batch = call.get("batch")
    owned = shares(batch, len(batch["num_images"])) if batch.get("num_images") is not None else None
    if owned is None:
        return call.run()
    return batch | {name: list(batch[name].split(counts)) for name, counts in owned.items()}


def join_the_rest(call: Call) -> Any:
    import torch

    batch = call.run()
    return batch | {
        name: torch.cat(batch[name]) for name in (*WITH_PIXELS, *PER_IMAGE) if type(batch.get(name)) is list
    }


def score_by_owner(call: Call) -> Any:
    return call.run() if call.get("pixel_values") is None else score_in_chunks(call, score_whole)


FAULT = Fault(
    id="pixel-routing",
    effect="When rows have different numbers of images, the loss gives rows each other's images, or crashes.",
    remedy="Pixels go to rows by the layout that their tensors have.",
    affects={"trl": ">=0.24"},
    errors=["Image features and image tokens do not match"],
    fixes=[
        Wrap(f"{_UTILS}:split_pixel_values_by_grid", around=split_by_owner, needs=("batch",)),
        Wrap(f"{_UTILS}:unsplit_pixel_values_by_grid", around=join_the_rest),
        at_scoring("batch_size", "pixel_values", "num_images", around=score_by_owner),
    ],
    probe="scoring:several_images",
)
