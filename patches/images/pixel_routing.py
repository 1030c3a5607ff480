"""TRL deals a batch's pixels out to rows by guessing their layout from their length.

Older releases assume one entry for each row, which breaks LLaVA and Gemma3 as soon as a row has two images or none.
Newer ones assume one for each image whenever the totals happen to agree, which hands Idefics3's rows each other's.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.trainers.pixels import PER_IMAGE, WITH_PIXELS, entries_by_row
from vlfix._seams.trainers.scoring import at_scoring, score_in_chunks

_UTILS = "trl.trainer.utils"


def _trls_shares(call: Call) -> list[int] | None:
    """Returns how many entries TRL would give each row. A tensor that it leaves whole is cut by row later."""
    try:
        pixels = call.original(call.get("batch"))["pixel_values"]
    except Exception:  # stock would crash here
        return None
    return list(map(len, pixels)) if isinstance(pixels, list) else [1] * len(pixels)


def split_by_owner(call: Call) -> object:
    batch = call.get("batch")
    owned = entries_by_row(batch, len(batch["num_images"])) if batch.get("num_images") is not None else None
    if owned is None:
        return DECLINED
    acted(__name__, _trls_shares(call) != owned["pixel_values"])
    return batch | {name: list(batch[name].split(counts)) for name, counts in owned.items()}


def join_the_other_image_inputs(call: Call, batch: dict[str, Any]) -> dict[str, object]:
    import torch

    return batch | {
        name: torch.cat(batch[name]) for name in (*WITH_PIXELS, *PER_IMAGE) if type(batch.get(name)) is list
    }


def score_by_owner(call: Call) -> object:
    is_uneven = set(call.get("num_images") or [1]) != {1} and call.get("image_grid_thw") is None
    acted(__name__, is_uneven and call.get("pixel_values") is not None, earns_credit=False)
    return DECLINED if call.get("pixel_values") is None else score_in_chunks(call)


FAULT = Fault(
    id="pixel-routing",
    kind="wrong",
    trigger="Training on rows with different numbers of images.",
    setting="several images a row",
    effect="When rows have different numbers of images, the loss gives rows each other's images, or crashes.",
    remedy="Pixels go to rows by the layout that their tensors have.",
    affects={"trl": ">=0.24,<1.21"},
    harms=lambda subject: subject.sees_images() and not subject.takes("image_grid_thw"),
    requires=["text-only-rows"],
    errors=[
        ErrorPattern(errors.IMAGE_TOKENS, near=errors.IN_SCORING),
        "The number of images in the text [...] and images [",
    ],
    fixes=[
        Wrap(f"{_UTILS}:split_pixel_values_by_grid", replace=split_by_owner, needs=("batch",)),
        Wrap(f"{_UTILS}:unsplit_pixel_values_by_grid", after=join_the_other_image_inputs),
        at_scoring(split=score_by_owner, place=places.Scoring.PIXELS_BY_ROW),
    ],
)
