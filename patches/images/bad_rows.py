"""A row that cannot be read or encoded ends a run midway, with an error that names neither the row nor its file.

Nothing here runs until an error has been raised.
"""

import contextlib
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import row_forms
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.rollout import current_rollout
from vlfix._seams.trainers.rows import Row, images_of, is_a_conversation
from vlfix._seams.trainers.samples import Sample, sample_of, source_of
from vlfix._seams.upstream import Trainer

_OF_DATA = (ValueError, TypeError, LookupError, OSError, AttributeError, StopIteration, RuntimeError)


def _cause_in_its_form(trainer: Trainer, row: Row) -> str | None:
    prompt, images = row.get("prompt"), len(images_of(row))
    if isinstance(prompt, str) and images and is_loaded_within("trl", ">=0.25"):
        return "has an image beside a prompt that has been through the chat template. Keep the prompt conversational."
    if not is_a_conversation(prompt) or prompt is None:
        return None
    marker = str(getattr(trainer.processing_class, "image_token", None) or "")
    if marker and any(marker in text for text in row_forms.texts_of(prompt)):
        return f'spells out the placeholder {marker} in its text. Take it out, or put a part {{"type": "image"}} there.'
    slots, inline = len(row_forms.slots_in(prompt, "image")), len(Sample(prompt).media("image"))
    if inline and slots != images:
        return f"has {images} images in its column, and {slots} empty image parts in its prompt. Give each one place."
    return None


def _fails_alone_too(trainer: Trainer, row: Row, error: Exception) -> bool:
    try:
        if (sample := sample_of(row.get("prompt"), images_of(row))).kinds:
            encoder_of(trainer).run([sample])
    except Exception as own:
        return type(own) is type(error)
    return False


def _number_of(trainer: Trainer, row: Row) -> int | None:
    """Finds the one stored row that has the same plain cells."""
    dataset = trainer.train_dataset if trainer.model.training else trainer.eval_dataset
    if type(dataset).__name__ != "Dataset":
        return None
    names = [name for name in dataset.column_names if isinstance(row.get(name), str | int | float)]
    names = names or [name for name in dataset.column_names if name == "prompt"]
    found = [at for at, own in enumerate(dataset.with_format(None).select_columns(names)) if own.items() <= row.items()]
    return found[0] if len(found) == 1 else None


def _name_of(trainer: Trainer, row: Row) -> str:
    prompt: Any = row.get("prompt")
    sample = sample_of(prompt, images_of(row))
    sources = [*sample.images, *(source_of(part) for part in sample.media("image") if isinstance(part, dict))]
    files = [
        str(name)[:200]
        for each in sources
        if (name := each if isinstance(each, str) else getattr(each, "filename", ""))
    ]
    words = " ".join(row_forms.texts_of(prompt)) if is_a_conversation(prompt) else str(prompt)
    number = None
    with contextlib.suppress(Exception):  # the error at hand matters more
        number = _number_of(trainer, row)
    return f"{'the row' if number is None else f'row {number}'} ({', '.join([repr(words[-60:]), *files])})"


def name_the_row(call: Call) -> object:
    try:
        return call.run()
    except _OF_DATA as error:
        trainer, rollout = call.instance, current_rollout(call.instance)
        is_explained = str(error).startswith("vlfix:") or "out of memory" in str(error)
        for row in (
            rollout.rows if rollout and not rollout.is_sampled and sees_images(trainer) and not is_explained else ()
        ):
            if cause := _cause_in_its_form(trainer, row):
                raise ValueError(f"vlfix: {_name_of(trainer, row)} {cause}") from error
            if _fails_alone_too(trainer, row, error):
                _add_to(error, f"the processor cannot encode {_name_of(trainer, row)}; mend it, or filter it out")
                break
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
    effect="The run ends midway, with an error that names neither the row nor its file.",
    remedy="The error names the row, its file and the cause.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    errors=["absolute aspect ratio must be smaller than 200", "image file is truncated"],
    upstream=["https://github.com/huggingface/trl/issues/5041"],
    fixes=[
        *PLAN,
        *(AtTrainer(step, around=name_the_row, place=places.Rollout.BAD_ROWS) for step in ("rollout", "pairs")),
        Wrap("datasets.features.image:Image.decode_example", around=name_the_file, needs=("value",)),
        Wrap("datasets.arrow_dataset:Dataset.__getitems__", around=name_the_stored_row, needs=("keys",)),
    ],
)
