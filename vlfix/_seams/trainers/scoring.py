"""The trainer's scoring method, which cuts a batch into chunks and guesses which pixels go with each.

A fix that `split`s does that cutting for it, once. Its `around` then sees each chunk, with that chunk's own images.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fix
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.pixels import PER_IMAGE, WITH_PIXELS, entries_by_row


def media_of(call: Call) -> Any:
    """Returns what stands for a call's media: pixels, tickets, each row's list of images, or None."""
    return form_of(call.instance).media_of(call)


def images_by_row(call: Call) -> list[int] | None:
    images = call.get("images")
    return [len(row or ()) for row in images] if isinstance(images, list) else call.get("num_images")


def at_scoring(**fix: Any) -> Fix:
    return AtTrainer("scoring", needs=("batch_size", "pixel_values", "num_images"), **fix)


def _chunk(call: Call, owned: Mapping[str, list[int]], start: int, end: int) -> Call:
    part, rows = call.copy(), len(call.get("input_ids"))
    for name, value in call.by_name().items():
        if name in owned:
            edges = [0, *itertools.accumulate(owned[name])]
            part.set(name, value[edges[start] : edges[end]])
        elif (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == rows:
            part.set(name, value[start:end])
    part.set("batch_size", end - start)
    if not has_no_image(part) and form_of(call.instance).keeps_the_processors_tensors:
        take_whole(part)
    return part


def score_in_chunks(call: Call) -> object:
    import torch

    rows = len(call.get("input_ids"))
    owned = entries_by_row(call.by_name(), rows)
    if owned is None and call.get("pixel_values") is not None:
        return DECLINED
    size = call.get("batch_size") or rows
    results = [_chunk(call, owned or {}, start, min(start + size, rows)).run() for start in range(0, rows, size)]
    if len(results) == 1:
        return results[0]
    return tuple(
        None if parts[0] is None else torch.cat(parts) if parts[0].ndim else torch.stack(parts).mean()
        for parts in zip(*results, strict=True)
    )


def has_no_image(call: Call) -> bool:
    counts = images_by_row(call)
    return media_of(call) is None or (counts is not None and not any(counts))


def drop_images(call: Call) -> None:
    for name in (*WITH_PIXELS, *PER_IMAGE, "num_tiles"):
        if call.get(name) is not None:
            call.set(name, None)


def take_whole(chunk: Call) -> None:
    """Sets the arguments under which each of the scoring method's own slices takes everything."""
    pixels, rows = chunk.get("pixel_values"), len(chunk.get("input_ids"))
    if all(chunk.get(name) is None for name in ("image_grid_thw", "num_tiles", "image_position_ids")):
        if len(pixels) == rows:
            chunk.set("num_images", [1] * rows)
        chunk.set("batch_size", max(rows, len(pixels)))
