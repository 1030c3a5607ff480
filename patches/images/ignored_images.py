"""Older trainers train on the text alone when they do not know the dataset's image column.

Before 0.20 they know none, and before 0.24 only `image`, which every row must fill. A fork may bring the images
by its own route, so the check goes by what the model is really given.
"""

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._engine.releases import matches
from vlfix._engine.stack import version_of
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.forward import is_compiling
from vlfix._seams.models import takes, token_id
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.columns import named_by_the_rewards
from vlfix._seams.trainers.parts import bare_model, sees_images
from vlfix._seams.trainers.rows import READ_AHEAD, images_of, opening_rows
from vlfix._seams.trainers.samples import sample_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer

_IMAGES = ("pixel_values", "images", "grid_thw")
_OTHER_WAYS_IN = ("inputs_embeds", "image_hidden_states")


def note_the_inputs(call: Call) -> None:
    if is_compiling() or (seen := context.inputs_seen) is None:
        return
    ids, marker = call.get("input_ids"), token_id(getattr(call.instance, "config", None), "image")
    if any(call.get(name) is not None for name in (*_IMAGES, *_OTHER_WAYS_IN)):
        seen.add("image")
    elif ids is not None:
        seen.add("placeholder" if marker is not None and ids.shape[-1] > 1 and (ids == marker).any() else "text")


def _complaint() -> str:
    if matches({"trl": ">=0.20"}, {"trl": version_of("trl")}):
        return (
            f"TRL {version_of('trl')} ignores the `images` column, and would train without the images. "
            "Put one image for each row in a column named `image`, or install TRL 0.24 or later."
        )
    return (
        f"the dataset has images, but the GRPOTrainer of TRL {version_of('trl')} passes only text to the "
        "model. Install TRL 0.20 or later (with transformers 4.53.2 or later), or a trainer that takes images."
    )


def _is_meant_for_the_model(trainer: Trainer) -> bool:
    """Says whether the images are for the model. With a text model, or a reward that reads the column, they are not."""
    return Subject(bare_model(trainer)).sees_images() and named_by_the_rewards(trainer).isdisjoint({"image", "images"})


def watch_the_model(call: Call) -> object:
    """Stops the run if the model gets no image from rows that have some. It looks only until that is settled."""
    trainer, rows, state = call.instance, call.get("inputs"), state_of(call.instance)
    if isinstance(rows, list):  # the loss gets tensors, and with vLLM its forward is the only one
        state.rows_have_images = any(map(images_of, rows))
    if state.has_checked_model_inputs or not state.rows_have_images:
        return call.run()
    seen: set[str] = set()
    try:
        with context.having(inputs_seen=seen):
            result = call.run()
    except ValueError as error:
        if not seen and "`images` are expected" in str(error):
            raise ValueError(f"vlfix: {_complaint()}") from error
        raise
    if seen and "image" not in seen and ("placeholder" in seen or _is_meant_for_the_model(trainer)):
        raise ValueError(f"vlfix: {_complaint()} If the model is not meant to see them, skip ignored-images.")
    state.has_checked_model_inputs |= bool(seen)
    return result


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


def _takes_images(cls: type) -> bool:
    return any(takes(cls, "forward", name) for name in _IMAGES)


FAULT = Fault(
    id="ignored-images",
    kind="guard",
    trigger="Training on an image column that this TRL does not know.",
    effect="The trainer ignores an image column that it does not know, and trains on the text alone.",
    remedy="The run stops before its first step, and names the column and the release that takes it.",
    affects={"trl": ">=0.14,<0.24"},
    harms=Subject.sees_images,
    errors=["`images` are expected as arguments to a `PaliGemmaProcessor` instance"],
    fixes=[
        AtTrainer(
            "batches", around=watch_the_model, place=places.Batches.IGNORED_IMAGES, only_on={"trl": ">=0.15,<0.16"}
        ),
        AtTrainer("rollout", around=watch_the_model, place=places.Rollout.IGNORED_IMAGES, only_on={"trl": ">=0.16"}),
        AtTrainer("loss", around=watch_the_model, place=places.Loss.IGNORED_IMAGES),
        EachClass(
            "forward",
            where=_takes_images,
            expects={"llava.LlavaForConditionalGeneration": ">=4.45"},
            check=note_the_inputs,
            place=places.Forward.IGNORED_IMAGES,
        ),
        AtTrainer(
            "rollout", check=refuse_empty_cells, place=places.Rollout.IMAGE_IN_EVERY_ROW, only_on={"trl": ">=0.20"}
        ),
        READ_AHEAD,
    ],
)
