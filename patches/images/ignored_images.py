"""Older trainers train on the text alone when they do not know the dataset's image column.

Before 0.20 they know none, and before 0.24 only `image`, which every row must fill. A fork may bring the images
by its own route, so the watch goes by what the model is really given.
"""

from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.stack import version_of
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.rows import READ_AHEAD, images_of, opening_rows
from vlfix._seams.trainers.samples import sample_of
from vlfix._seams.trainers.state import state_of
from vlfix.patches.images._watch import WATCH


def refuse_empty_cells(call: Call) -> None:
    trainer, rows = call.instance, call.get("inputs")
    if not sees_images(trainer) or "image" not in rows[0]:
        return
    ahead = opening_rows(trainer, rows) if state_of(trainer).is_first(refuse_empty_cells) else []
    if any(not images_of(row) and not sample_of(row.get("prompt"), []).kinds for row in (*rows, *ahead)):
        raise ValueError(
            f"vlfix: TRL {version_of('trl')} needs an image in every row of the `image` column, and some rows have "
            "none. Filter those rows out, or install TRL 0.24 or later."
        )


FAULT = Fault(
    id="ignored-images",
    kind="guard",
    trigger="Training on an image column that this TRL does not know.",
    setting="an images column",
    effect="The trainer ignores an image column that it does not know, and trains on the text alone.",
    remedy="The run stops before its first step, and names the column and the release that takes it.",
    affects={"trl": ">=0.14,<0.24"},
    harms=Subject.sees_images,
    errors=["`images` are expected as arguments to a `PaliGemmaProcessor` instance"],
    fixes=[
        *WATCH,
        AtTrainer(
            "rollout", check=refuse_empty_cells, place=places.AtRollout.IMAGE_IN_EVERY_ROW, only_on={"trl": ">=0.20"}
        ),
        READ_AHEAD,
    ],
)
