"""Rows with no image crash a batch that has some.

TRL hands the processor a `None` for them, and hands the vision tower empty tensors when a whole micro-batch has none.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import errors, places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encodings import token_fields, token_rows, with_blank_rows
from vlfix._seams.trainers.media_route import media_route
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.pixels import is_laid_out_by_row
from vlfix._seams.trainers.rollout import Rollout, at_processor
from vlfix._seams.trainers.row_edits import edit_rows
from vlfix._seams.trainers.rows import Row, images_of, in_parts
from vlfix._seams.trainers.scoring import at_scoring, drop_images, has_no_image, score_in_chunks
from vlfix._seams.trainers.specs import BATCHED, WITH_TENSORS, spec_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer

_WITH_TENSORS = {"trl": WITH_TENSORS}


def _with(call: Call, **options: object) -> Any:
    changed = call.copy()
    changed.kwargs |= options
    return changed.run()


def _has_text_only_rows(rollout: Rollout) -> bool:
    state = state_of(rollout.trainer)
    return (state.has_image_column or "image" in state.kinds) and not all(s.media("image") for s in rollout.samples)


def in_two_parts(rollout: Rollout, call: Call) -> object:
    """Encodes the rows with images apart from the others, and joins the results."""
    # Processors reject, misplace or drop a row with no image beside rows that have one.
    images, texts = call.kwargs.get("images"), call.kwargs.get("text")
    if not _has_text_only_rows(rollout) or not isinstance(images, list) or not isinstance(texts, list):
        return call.run()
    if call.kwargs.get("videos") or call.kwargs.get("audio"):  # they could not be dealt out to the two parts
        return call.run()
    flags = [row is not None and row != [] for row in images]
    images = list(itertools.compress(images, flags))
    if len(flags) != len(texts):  # some chat templates leave the empty rows out
        flags = [bool(sample.media("image")) for sample in rollout.samples]
    if not images or len(flags) != len(texts) or sum(flags) != len(images) or all(flags):
        acted(__name__)
        return _with(call, images=images or None)
    acted(__name__)
    with_images, plain = (
        [text for text, flag in zip(texts, flags, strict=True) if flag is kind] for kind in (True, False)
    )
    output = _with(call, text=with_images, images=images)
    rows = {True: iter(token_rows(output)), False: iter(token_rows(_with(call, text=plain, images=None)))}
    pad_id = call.instance.tokenizer.pad_token_id if call.get("padding") else None
    output.update(token_fields([next(rows[flag]) for flag in flags], pad_id, call.get("return_tensors") == "pt"))
    output.update(with_blank_rows(output, flags))
    return output


def with_turns_in_parts(rollout: Rollout, call: Call) -> object:
    """Turns each message's text into a list of parts."""
    # In a batch with no image TRL leaves the text as strings, which processors misread, or crash on.
    turns = call.args[1]
    would_crash = call.get("tokenize") and is_loaded_within("transformers", "<5.7")
    if (would_crash or _has_text_only_rows(rollout)) and isinstance(turns, list) and turns:
        talks = [turns] if isinstance(turns[0], dict) else turns
        acted(
            __name__,
            any(isinstance(turn.get("content"), str) for talk in talks for turn in talk if isinstance(turn, dict)),
        )
        call.args[1] = in_parts(turns) if isinstance(turns[0], dict) else list(map(in_parts, turns))
    return call.run()


def with_empty_lists(trainer: Trainer, rows: Sequence[Row]) -> list[Row]:
    column = "images" if "images" in rows[0] else "image"
    has_gaps = sees_images(trainer) and any(row.get(column, ()) is None for row in rows)
    return [{"images": images_of(row)} for row in rows] if has_gaps else []


def score_apart(call: Call) -> object:
    counts = call.get("num_images")
    return DECLINED if counts is None or all(counts) else score_in_chunks(call)


def skip_the_tower(chunk: Call) -> object:
    if has_no_image(chunk):
        acted(__name__, chunk.get("pixel_values") is not None)
        drop_images(chunk)
    return chunk.run()


def skip_the_tower_in_a_whole_batch(call: Call) -> None:
    """Drops empty or blank pixels from a call of Liger's loss, which is not told how many images there are."""
    if (pixels := call.get("pixel_values")) is None:
        return
    if len(pixels) == 0 or (is_laid_out_by_row(call.by_name()) and not pixels.any()):
        acted(__name__)
        drop_images(call)


def cannot_be_scored_apart(rollout: Rollout) -> bool:
    """Says whether a batch with text-only rows needs the media route."""
    # Distillation has no scoring method to split, and no count of images there.
    has_images = "image" in rollout.kinds and form_of(rollout.trainer).keeps_the_processors_tensors
    return has_images and _has_text_only_rows(rollout) and not spec_of(rollout.trainer).method("scoring")


FAULT = Fault(
    id="text-only-rows",
    kind="crash",
    trigger="Training on a dataset in which some rows have no image.",
    setting="rows without an image",
    effect="A text-only row among image rows, or a micro-batch with no image, crashes the step.",
    remedy="Such rows are processed apart from the others, and such micro-batches get no pixels.",
    affects={"trl": ">=0.24"},
    harms=Subject.sees_images,
    errors=[
        ErrorPattern(
            "repeats must have the same size as input along dim", ["get_vision_interpolation"], needs_a_traceback=True
        ),
        ErrorPattern(
            "object of type 'NoneType' has no len()", inside=["_generate_single_turn", "prepare_multimodal_messages"]
        ),
        "only a single or a list of entries is supported but got type=<class 'NoneType'>",
        ErrorPattern("torch.cat(): expected a non-empty list of Tensors", inside=["get_image_features", "rot_pos_emb"]),
        ErrorPattern("The number of images in the text [...] and images [", inside=["_tokenize_prompts"]),
        ErrorPattern("Number of elements of source < number of ones in mask", inside=["inputs_merger"]),
        ErrorPattern("string indices must be integers", inside=["processing_utils.py:apply_chat_template"]),
        ErrorPattern(
            errors.OUT_OF_BOUNDS,
            inside=["modeling_idefics", "modeling_smolvlm"],
            needs_a_traceback=True,
            sizes=lambda index, _, size: index == size,
        ),
    ],
    trainers=BATCHED,
    fixes=[
        *edit_rows(with_empty_lists, places.AtRollout.EMPTY_CELLS),
        *at_processor("__call__", in_two_parts, places.AtProcessor.TEXT_ONLY_ROWS),
        *at_processor("apply_chat_template", with_turns_in_parts, places.AtProcessor.TEXT_ONLY_ROWS),
        at_scoring(
            split=score_apart, around=skip_the_tower, place=places.Scoring.TEXT_ONLY_ROWS, only_on=_WITH_TENSORS
        ),
        AtTrainer(
            "hidden states",
            prepare=skip_the_tower_in_a_whole_batch,
            place=places.Scoring.TEXT_ONLY_ROWS,
            only_on=_WITH_TENSORS,
        ),
        *media_route(cannot_be_scored_apart, place=places.AtRollout.TEXT_ONLY_ROWS),
    ],
)
