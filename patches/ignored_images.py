"""Older trainers train on the text alone when they do not know the dataset's image column.

Before 0.20 they know none, and before 0.24 only `image`, which every row must fill. The check sits in the stock
method that would ignore the images, so a fork that replaces the method still runs.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap
from vlfix._stack import version_of

from ._trainer import ROLLOUT, TRAINER, config_of, images_of, opening_rows


def _rows(call: Call) -> list[dict[str, Any]]:
    """The batch, and at the first step the dataset's opening rows."""
    trainer, batch = call.instance, call.get("inputs")
    if not isinstance(batch, list) or not hasattr(config_of(trainer), "vision_config"):
        return []
    if vars(trainer).get("_vlfix_saw_columns"):
        return batch
    trainer._vlfix_saw_columns = True
    return [*batch, *opening_rows(trainer)]


def refuse_any_image(call: Call) -> None:
    if any(images_of(row) for row in _rows(call)):
        raise ValueError(
            f"vlfix: the dataset has images, but the GRPOTrainer of TRL {version_of('trl')} passes only text to the "
            "model. Install TRL 0.20 or later (with transformers 4.53.2 or later), or a trainer that takes images."
        )


def refuse_other_columns(call: Call) -> None:
    rows = _rows(call)
    if any("image" not in row and row.get("images") for row in rows):
        raise ValueError(
            f"vlfix: TRL {version_of('trl')} ignores the `images` column, and would train without the images. "
            "Put one image for each row in a column named `image`, or install TRL 0.24 or later."
        )
    if any("image" in row and row["image"] is None for row in rows):
        raise ValueError(
            f"vlfix: TRL {version_of('trl')} needs an image in every row of the `image` column, and some rows have "
            "none. Filter those rows out, or install TRL 0.24 or later."
        )


FAULT = Fault(
    id="ignored-images",
    effect="The trainer ignores an image column that it does not know, and trains on the text alone.",
    remedy="The run stops before its first step, and names the column and the release that takes it.",
    affects={"trl": ">=0.14,<0.24"},
    errors=["`images` are expected as arguments to a `PaliGemmaProcessor` instance"],
    fixes=[
        Wrap(f"{TRAINER}.compute_loss", before=refuse_any_image, only_on={"trl": ">=0.14,<0.15"}),
        Wrap(f"{TRAINER}._prepare_inputs", before=refuse_any_image, only_on={"trl": ">=0.15,<0.16"}),
        Wrap(ROLLOUT, before=refuse_any_image, needs=("inputs",), only_on={"trl": ">=0.16,<0.20"}),
        Wrap(ROLLOUT, before=refuse_other_columns, needs=("inputs",), only_on={"trl": ">=0.20,<0.24"}),
    ],
    probe="refusals:ignored_columns",
)
