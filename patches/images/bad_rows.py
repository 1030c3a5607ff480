"""A row that cannot be read or encoded ends a run midway, with an error that names neither the row nor its file.

Nothing here runs until an error has been raised.
"""

from collections.abc import Sequence
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import row_forms
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import Encoder, encoder_of
from vlfix._seams.trainers.offline import at_collator, collation_of, opening_column
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.rollout import current_rollout
from vlfix._seams.trainers.row_names import name_of
from vlfix._seams.trainers.rows import Row, images_of, is_a_conversation
from vlfix._seams.trainers.samples import Sample, sample_of
from vlfix._seams.upstream import Processor

_OF_DATA = (ValueError, TypeError, LookupError, OSError, AttributeError, StopIteration, RuntimeError)


def _cause_in_its_form(processor: Processor, row: Row, column: str) -> str | None:
    prompt, images = row.get(column), len(images_of(row))
    if not is_a_conversation(prompt) or prompt is None:
        return None
    marker = str(getattr(processor, "image_token", None) or "")
    if marker and any(marker in text for text in row_forms.texts_of(prompt)):
        return f'spells out the placeholder {marker} in its text. Take it out, or put a part {{"type": "image"}} there.'
    slots, inline = len(row_forms.slots_in(prompt, "image")), len(Sample(prompt).media("image"))
    if inline and slots != images:
        return f"has {images} images in its column, and {slots} empty image parts in its prompt. Give each one place."
    return None


def _fails_alone_too(encoder: Encoder, sample: Sample, error: Exception) -> bool:
    try:
        if sample.kinds:
            encoder.run([sample])
    except Exception as own:
        return type(own) is type(error)
    return False


def _blame(error: Exception, rows: Sequence[Row], encoder: Encoder, datasets: list[Any], is_online: bool) -> None:
    """Raises an error that names a misshapen row, or adds to this one the row that fails by itself."""
    for row in rows if not str(error).startswith("vlfix:") and "out of memory" not in str(error) else ():
        column = "prompt" if is_online else opening_column(row)
        cause = None if isinstance(error, OSError) else _cause_in_its_form(encoder.processor, row, column)
        if is_online and isinstance(row.get(column), str) and images_of(row) and is_loaded_within("trl", ">=0.25"):
            cause = "has an image beside a prompt that has been through the chat template. Keep it conversational."
        if cause:
            raise ValueError(f"vlfix: {name_of(row, column, datasets)} {cause}") from error
        if _fails_alone_too(encoder, sample_of(row.get(column), images_of(row)), error):
            name = name_of(row, column, datasets)
            return _add_to(error, f"the processor cannot encode {name}; mend it, or filter it out")


def name_the_row(call: Call) -> object:
    try:
        return call.run()
    except _OF_DATA as error:
        trainer, rollout = call.instance, current_rollout(call.instance)
        if rollout and not rollout.is_sampled and sees_images(trainer):
            dataset = trainer.train_dataset if trainer.model.training else trainer.eval_dataset
            _blame(error, rollout.rows, encoder_of(trainer), [dataset], is_online=True)
        raise


def name_the_example(call: Call) -> object:
    rows = list(map(dict, call.get("examples"))) if (collation := collation_of(call.instance)) else []  # TRL edits them
    try:
        return call.run()
    except _OF_DATA as error:
        if collation:
            _blame(error, rows, collation.encoder, list(collation.datasets), is_online=False)
        raise


def _add_to(error: Exception, words: str) -> None:
    """Keeps the error's type, since a script may catch it to skip such rows."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} (vlfix: {words})",)


def name_the_file(call: Call) -> object:
    try:
        return call.run()
    except OSError as error:
        if (path := call.get("value").get("path")) and path not in str(error):
            _add_to(error, f"the file is {path}")
        raise


def name_the_stored_row(call: Call) -> object:
    try:
        return call.run()
    except OSError as error:
        for key in call.get("keys") if call.instance.format["type"] != "custom" else ():
            try:
                call.instance[key]
            except OSError:
                _add_to(error, f"it is in row {key}")
                break
        raise


FAULT = Fault(
    id="bad-rows",
    kind="guard",
    trigger="Training on a dataset with a truncated file, an image that the processor refuses, or a misshapen row.",
    setting="broken files",
    effect="The run ends midway, with an error that names neither the row nor its file.",
    remedy="The error names the row, its file and the cause.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    errors=["absolute aspect ratio must be smaller than 200", "image file is truncated"],
    upstream=["https://github.com/huggingface/trl/issues/5041"],
    fixes=[
        *PLAN,
        *(AtTrainer(step, around=name_the_row, place=places.AtRollout.BAD_ROWS) for step in ("rollout", "pairs")),
        *at_collator(around=name_the_example, place=places.Collator.BAD_ROWS),
        Wrap("datasets.features.image:Image.decode_example", around=name_the_file, needs=("value",)),
        Wrap("datasets.arrow_dataset:Dataset.__getitems__", around=name_the_stored_row, needs=("keys",)),
    ],
)
