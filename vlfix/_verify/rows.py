"""Takes one row out of a scoring call. It shares no code with the fixes that split batches, so it can judge them."""

from collections.abc import Sequence

import torch

from vlfix._engine.call import Call

_BESIDE_PIXELS = ("pixel_values", "pixel_attention_mask", "spatial_shapes", "image_position_ids")
_ONE_AN_IMAGE = ("image_grid_thw", "image_sizes")


def _span(counts: Sequence[int], row: int) -> slice:
    return slice(sum(counts[:row]), sum(counts[: row + 1]))


def _pixel_counts(call: Call, images: list[int]) -> list[int]:
    """Returns how many leading entries of `pixel_values` each row has."""
    if call.get("num_tiles") is not None:
        return list(call.get("num_tiles"))
    if (grids := call.get("image_grid_thw")) is not None:
        return [int(grids[_span(images, row)].prod(1).sum()) for row in range(len(images))]
    has_a_row_axis = call.get("pixel_values").ndim > 4 and call.get("image_sizes") is None
    return [1] * len(images) if has_a_row_axis else images


def one_row(call: Call, row: int) -> Call | None:
    """Returns the call for one row, or None when its pixels cannot be told from the other rows'."""
    single, rows, pixels = call.copy(), len(call.get("input_ids")), call.get("pixel_values")
    images = list(call.get("num_images") or [1] * rows)
    if pixels is not None and not torch.is_tensor(pixels):
        return None
    for name, value in call.by_name().items():
        if value is not None and name in (*_BESIDE_PIXELS, *_ONE_AN_IMAGE):
            counts = images if name in _ONE_AN_IMAGE or pixels is None else _pixel_counts(call, images)
            if sum(counts) != len(value):
                return None
            single.set(name, value[_span(counts, row)] if images[row] else None)
        elif (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == rows:
            single.set(name, value[row : row + 1] if images[row] or name != "num_tiles" else None)
    # Older trainers slice pixels by the batch size, so it must take in all of this row's.
    row_pixels = single.get("pixel_values")
    is_sliced_by_row = (
        row_pixels is not None and single.get("image_grid_thw") is None and single.get("num_tiles") is None
    )
    single.set("batch_size", len(row_pixels) if is_sliced_by_row else 1)
    if is_sliced_by_row and len(row_pixels) == 1 and single.accepts("num_images"):
        single.set("num_images", [1])
    return single
