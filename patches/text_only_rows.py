"""Rows with no image crash a batch that has some.

TRL hands the processor a `None` for them, and hands the vision tower empty tensors when a whole micro-batch has none.
"""

import functools
import itertools
from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap

from ._encodings import token_fields, token_rows, with_blank_rows
from ._pixels import drop_images, has_no_image, score_in_chunks, score_whole
from ._trainer import ROLLOUT, at_scoring, images_of, in_parts, processor_through, sees_images


def _in_two_parts(has_image: list[bool], processor: Any, *args: Any, **options: Any) -> Any:
    """Processors reject, misplace or drop a row with no image, each in its own way, so they never get a mix."""
    images, texts = options.get("images"), options.get("text")
    if not isinstance(images, list) or not isinstance(texts, list):
        return processor(*args, **options)
    flags = [row is not None and row != [] for row in images]
    images = list(itertools.compress(images, flags))
    flags = flags if len(flags) == len(texts) else has_image  # some chat templates leave the empty rows out
    if not images or len(flags) != len(texts) or sum(flags) != len(images) or all(flags):
        return processor(*args, **options | {"images": images or None})
    pictured, plain = (
        [text for text, flag in zip(texts, flags, strict=True) if flag is kind] for kind in (True, False)
    )
    output = processor(*args, **options | {"text": pictured, "images": images})
    parts = {True: output, False: processor(*args, **options | {"text": plain, "images": None})}
    rows = {flag: iter(token_rows(part)) for flag, part in parts.items()}
    pad_id = processor.tokenizer.pad_token_id if options.get("padding") else None
    output.update(token_fields([next(rows[flag]) for flag in flags], pad_id, options.get("return_tensors") == "pt"))
    output.update(with_blank_rows(output, flags))
    return output


def with_empty_lists(call: Call) -> Any:
    trainer, rows = call.instance, call.args[1]
    if not sees_images(trainer) or not {"image", "images"} & rows[0].keys() or all(map(images_of, rows)):
        return call.run()
    rows = [row | {"images": images_of(row)} for row in rows]
    if not any(map(images_of, rows)):  # TRL then leaves the text as strings, which processors' templates misread
        rows = [row | {"prompt": in_parts(row["prompt"])} if "prompt" in row else row for row in rows]
    call.args[1] = rows
    with processor_through(trainer, functools.partial(_in_two_parts, [bool(row["images"]) for row in rows])):
        return call.run()


def _score(chunk: Call) -> Any:
    if has_no_image(chunk):
        drop_images(chunk)
    return score_whole(chunk)


def skip_the_tower(call: Call) -> Any:
    counts = call.get("num_images")
    return call.run() if counts is None or all(counts) else score_in_chunks(call, _score)


FAULT = Fault(
    id="text-only-rows",
    effect="A text-only row among image rows, or a micro-batch with no image, crashes the step.",
    remedy="Such rows are processed apart from the others, and such micro-batches get no pixels.",
    affects={"trl": ">=0.24"},
    errors=[
        "object of type 'NoneType' has no len()",
        "only a single or a list of entries is supported but got type=<class 'NoneType'>",
        "torch.cat(): expected a non-empty list of Tensors",
    ],
    fixes=[
        Wrap(ROLLOUT, around=with_empty_lists),
        at_scoring("batch_size", "pixel_values", "num_images", around=skip_the_tower),
    ],
    probe="scoring:text_only_rows",
)
