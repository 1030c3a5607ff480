"""Which slices of a batch's image tensors belong to which row."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from vlfix._call import Call

WITH_PIXELS = ("pixel_values", "pixel_attention_mask", "spatial_shapes", "image_position_ids")
PER_IMAGE = ("image_grid_thw", "image_sizes")


def is_laid_out_by_row(batch: Mapping[str, Any]) -> bool:
    """[row, image, channel, ...], padded with blank images. With `image_sizes`, those axes are [image, tile, ...]."""
    return batch["pixel_values"].ndim >= 5 and batch.get("image_sizes") is None


def shares(batch: Mapping[str, Any], rows: int) -> dict[str, list[int]] | None:
    """For each image tensor, how many of its leading entries each row owns. None when the layout is unknown."""
    pixels, grids, images = batch.get("pixel_values"), batch.get("image_grid_thw"), batch.get("num_images")
    if not hasattr(pixels, "ndim"):
        return None
    images = [1] * rows if images is None else list(images)
    if batch.get("num_tiles") is not None:
        counts = list(batch["num_tiles"])
    elif grids is not None:
        counts = [int(owned.prod(-1).sum()) for owned in grids.split(images)] if len(grids) == sum(images) else []
    elif is_laid_out_by_row(batch):
        counts = [1] * rows
    else:
        counts = images
    found = {name: counts for name in WITH_PIXELS} | {name: images for name in PER_IMAGE}
    found = {name: owned for name, owned in found.items() if batch.get(name) is not None}
    return found if all(sum(owned) == len(batch[name]) for name, owned in found.items()) else None


def arguments_of(call: Call) -> dict[str, Any]:
    return dict(zip(call.parameters.names, call.args, strict=False)) | call.kwargs


def chunk(call: Call, owned: Mapping[str, list[int]], start: int, end: int) -> Call:
    part, rows = call.copy(), len(call.get("input_ids"))
    for name, value in arguments_of(call).items():
        if name in owned:
            edges = [0, *itertools.accumulate(owned[name])]
            part.set(name, value[edges[start] : edges[end]])
        elif (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == rows:
            part.set(name, value[start:end])
    part.set("batch_size", end - start)
    return part


def score_in_chunks(call: Call, score: Callable[[Call], Any]) -> Any:
    """Do the scoring method's chunking for it, giving each chunk its own rows' images."""
    import torch

    rows = len(call.get("input_ids"))
    owned = shares(arguments_of(call), rows)
    if owned is None and call.get("pixel_values") is not None:
        return call.run()
    size = call.get("batch_size") or rows
    results = [score(chunk(call, owned or {}, start, min(start + size, rows))) for start in range(0, rows, size)]
    if len(results) == 1:
        return results[0]
    return tuple(
        None if parts[0] is None else torch.cat(parts) if parts[0].ndim else torch.stack(parts).mean()
        for parts in zip(*results, strict=True)
    )


def has_no_image(call: Call) -> bool:
    counts = call.get("num_images")
    return call.get("pixel_values") is None or (counts is not None and not any(counts))


def drop_images(call: Call) -> None:
    for name in (*WITH_PIXELS, *PER_IMAGE, "num_tiles"):
        if call.get(name) is not None:
            call.set(name, None)


def score_whole(call: Call) -> Any:
    """Run the scoring method on one chunk, with arguments under which each of its slices takes everything."""
    pixels, rows = call.get("pixel_values"), len(call.get("input_ids"))
    if pixels is None or call.get("image_grid_thw") is not None or call.get("num_tiles") is not None:
        return call.run()
    if call.accepts("num_images") and len(pixels) == rows:
        call.set("num_images", [1] * rows)
    call.set("batch_size", max(rows, len(pixels)))
    return call.run()
