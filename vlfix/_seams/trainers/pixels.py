"""Which slices of a batch's image tensors belong to which row."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

WITH_PIXELS = ("pixel_values", "pixel_attention_mask", "spatial_shapes", "image_position_ids")
PER_IMAGE = ("image_grid_thw", "image_sizes")
MEDIA_KEYS = (*WITH_PIXELS, *PER_IMAGE, "num_images", "num_tiles", "token_type_ids", "mm_token_type_ids")
"""All that TRL's batches carry of a processor's output."""


def is_laid_out_by_row(batch: Mapping[str, Any]) -> bool:
    """Says whether pixels are [row, image, channel, ...]. With `image_sizes`, those axes are [image, tile, ...]."""
    return batch["pixel_values"].ndim >= 5 and batch.get("image_sizes") is None


def entries_by_row(
    batch: Mapping[str, Any], rows: int, patches: Sequence[int] | None = None
) -> dict[str, list[int]] | None:
    """Returns how many leading entries of each image tensor each row owns, or None if the layout is unknown."""
    # `patches` are each row's, where they have been read from the grids already.
    pixels, grids, images = batch.get("pixel_values"), batch.get("image_grid_thw"), batch.get("num_images")
    if not hasattr(pixels, "ndim"):
        return None
    images = [1] * rows if images is None else list(images)
    if batch.get("num_tiles") is not None:
        counts = list(batch["num_tiles"])
    elif grids is not None:
        sizes = iter(grids.prod(-1).tolist() if patches is None else ())
        counts = [sum(itertools.islice(sizes, count)) for count in images] if patches is None else list(patches)
    elif is_laid_out_by_row(batch):
        counts = [1] * rows
    else:
        counts = images
    found = {name: counts for name in WITH_PIXELS} | {name: images for name in PER_IMAGE}
    found = {name: owned for name, owned in found.items() if batch.get(name) is not None}
    return found if all(sum(owned) == len(batch[name]) for name, owned in found.items()) else None
