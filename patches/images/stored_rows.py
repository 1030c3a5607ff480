"""TRL takes a row in one form, and datasets as they are really stored and written come in several.

Most of the others crash without advice. Some lose their words in the chat template.
"""

import functools
from collections.abc import Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import errors, places
from vlfix._seams.context import context
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import row_forms
from vlfix._seams.trainers.columns import is_filled
from vlfix._seams.trainers.offline import Collation, conversations_in, edit_examples, opening_column
from vlfix._seams.trainers.parts import bare_model, has_environments, is_online_dpo, names_in_effect, sees_images
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS
from vlfix._seams.trainers.row_edits import edit_rows
from vlfix._seams.trainers.rows import Row, images_of, is_a_conversation
from vlfix._seams.trainers.state import once_per_trainer
from vlfix._seams.upstream import Processor, Trainer


def _render(processor: Processor, options: dict[str, Any], turns: row_forms.Turns) -> str | None:
    try:
        return str(processor.apply_chat_template(turns, **options | {"tokenize": False}))
    except Exception:  # the trainer's own call will say why
        return None


def _in_the_right_column(trainer: Trainer, row: Row) -> Row:
    """`images` must hold a list, and `image` one image."""
    if is_loaded_within("trl", "<0.24") or is_online_dpo(trainer):
        cell = row.get("image")
        return {"image": cell[0]} if isinstance(cell, list) and len(cell) == 1 and is_filled(cell[0], "image") else {}
    cell = row["images"] if "images" in row else row.get("image")
    if "images" in row:
        return {"images": [cell]} if hasattr(cell, "getbands") or isinstance(cell, str | bytes | dict) else {}
    is_a_list = isinstance(cell, list) and not any(isinstance(each, list | int | float) for each in cell)
    return {"images": cell} if is_a_list else {}


@once_per_trainer
def _takes_videos(trainer: Trainer) -> bool:
    # InternVL's processor puts a video's frames among the images, so its model has no input for videos.
    return Subject(bare_model(trainer)).takes("video") or hasattr(trainer.processing_class, "video_processor")


def _videos_to_show(trainer: Trainer, row: Row) -> list[object]:
    videos = row_forms.videos_in(row, "videos") or row_forms.videos_in(row, "video")
    return videos if videos and _takes_videos(trainer) else []


def _cleaned(trainer: Trainer, row: Row) -> Row:
    changes = _in_the_right_column(trainer, row)
    if not is_a_conversation(turns := row.get("prompt")) or not turns:
        return changes
    options = {"chat_template": getattr(trainer, "chat_template", None)}
    options |= getattr(trainer, "chat_template_kwargs", None) or {}
    render, images = functools.partial(_render, trainer.processing_class, options), len(images_of({**row, **changes}))
    turns = row_forms.with_plain_parts(row_forms.without_arrows_keys(turns, render))
    if videos := _videos_to_show(trainer, row):
        turns = row_forms.with_videos(turns, videos)
    if not is_online_dpo(trainer) and ("image" in row or is_loaded_within("trl", ">=0.24")):
        marker = str(getattr(trainer.processing_class, "image_token", None) or "")
        turns = row_forms.with_a_slot_for_each_image(turns, images, marker)
    # With images, and in newer releases, TRL turns strings into parts itself.
    if not images and "prepare_multimodal_messages" not in names_in_effect(trainer, "_tokenize_prompts"):
        turns = row_forms.with_no_words_lost(turns, render)
    return changes if turns is row["prompt"] else {**changes, "prompt": turns}


def clean_the_rows(trainer: Trainer, rows: Sequence[Row]) -> list[Row]:
    if not sees_images(trainer):
        return []
    changes = [_cleaned(trainer, row) for row in rows]
    if any("images" in changed for changed in changes):  # TRL takes the column's name from the first row
        return [{"images": images_of(row), **changed} for row, changed in zip(rows, changes, strict=True)]
    return changes


def make_room_beside_an_observation(call: Call) -> None:
    """An environment's parts have turned the prompt's string into a list, in which TRL then finds no slots."""
    turns, images = call.get("messages"), call.get("images")
    if not images or not context.rollout or not has_environments(context.rollout.trainer):
        return
    has_a_string = any(isinstance(turn["content"], str) for turn in turns if turn["role"] == "user")
    if not has_a_string and not row_forms.slots_in(turns, "image"):
        acted(__name__)
        call.set("messages", row_forms.opened_with(turns, [{"type": "image"} for _ in images]))


def clean_an_example(collation: Collation, row: Row) -> Row:
    render, written = functools.partial(_render, collation.processor, {}), conversations_in(row)
    cleaned = {name: row_forms.without_arrows_keys(turns, render) for name, turns in written.items()}
    if (column := opening_column(row)) in ("messages", "prompt") and column in cleaned:
        marker = str(getattr(collation.processor, "image_token", None) or "")
        cleaned[column] = row_forms.with_a_slot_for_each_image(cleaned[column], len(images_of(row)), marker)
    return {name: turns for name, turns in cleaned.items() if turns is not written[name]}


FAULT = Fault(
    id="stored-rows",
    kind="crash",
    trigger="Keeping media inside the prompts of a Dataset, in a videos column, or in another everyday form.",
    setting="images inside messages",
    effect="The first rollout crashes without advice, or the chat template drops a turn's words.",
    remedy="Each row is put into the form that TRL takes.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    requires=["inline-pictures", "dropped-video", "image-loading"],
    errors=[
        "Number of images provided (1) does not match number of image placeholders (0)",
        "The total number of <image_token> tokens in the prompts should be the same as the number of images passed",
        ErrorPattern("StopIteration", inside=["get_text_with_replacements"], needs_a_traceback=True),
        ErrorPattern("Could not make a flat list of images from [['", inside=errors.IN_A_TRAINER),
        ErrorPattern("Invalid input type. Check that `images` and/or `text` are valid", inside=errors.IN_A_TRAINER),
        ErrorPattern(errors.IMAGE_TOKENS, inside=errors.IN_A_ROLLOUT, needs_a_traceback=True),
    ],
    upstream=["https://github.com/huggingface/trl/issues/4529"],
    fixes=[
        *edit_rows(clean_the_rows, places.AtRollout.STORED_ROWS),
        Wrap(
            "trl.data_utils:prepare_multimodal_messages",
            prepare=make_room_beside_an_observation,
            needs=("messages", "images"),
            only_on={"trl": ">=1.1"},
        ),
        *FOLLOW_ROLLOUTS,
        *edit_examples(clean_an_example, places.Collator.STORED_ROWS),
    ],
)
