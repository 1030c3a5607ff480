"""Errors in what a model is given. They are exact, so half precision cannot hide them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlfix._seams.models import is_model, submodules
from vlfix._seams.trainers.column_readers import columns_in_other_use
from vlfix._seams.trainers.samples import sample_of
from vlfix._seams.trainers.unseen import columns_of_media
from vlfix._seams.upstream import Module, Tensor, Trainer


def on_the_placeholders(types: Tensor, is_image: Tensor) -> Tensor:
    """Moves token types onto the placeholders. Marks of another count mean something else, and stay."""
    # PaliGemma's mark the answer, and so run on to the last token.
    is_of_images = types.count_nonzero() == is_image.sum() and not (types[:, -1].any() and not is_image[:, -1].any())
    return is_image.to(types.dtype) if is_of_images else types


def are_misplaced(inputs: Mapping[str, Any], image_id: int | None) -> dict[str, Tensor]:
    """Returns the right token types, for each input whose marks lie beside the image's placeholders."""
    ids, found = inputs.get("input_ids"), {}
    for name in ("token_type_ids", "mm_token_type_ids"):
        types: Any = inputs.get(name)
        if image_id is not None and ids is not None and getattr(ids, "ndim", 0) == getattr(types, "ndim", 0) == 2:
            right = on_the_placeholders(types, ids == image_id)
            if right is not types and not right.bool().equal(types[:, : ids.shape[1]].bool()):
                found[name] = right
    return found


@contextlib.contextmanager
def watching_token_types(model: Module, image_id: int | None, misplaced: list[str], fixes: bool) -> Iterator[None]:
    def look(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        right = are_misplaced(dict(zip(["input_ids"], args, strict=False)) | kwargs, image_id)
        misplaced.extend(right)
        return args, kwargs | right if fixes else kwargs

    with contextlib.ExitStack() as stack:
        for module in {model, *(part for part in submodules(model) if is_model(type(part)))}:
            stack.enter_context(module.register_forward_pre_hook(look, with_kwargs=True))
        yield


@contextlib.contextmanager
def watching_patch_positions(model: Module, clashes: list[int]) -> Iterator[None]:
    """Counts the patches that share a position."""
    # In an image that fits a tower's table, no two patches share a place. Padding takes the first.
    fits: list[bool] = []

    def see_pixels(layer: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        pixels: Any = kwargs.get("pixel_values", args[0] if args else None)
        fits[:] = [max(pixels.shape[-2:]) // layer.patch_size <= layer.num_patches_per_side]

    def see_ids(_: Module, args: tuple[Any, ...]) -> None:
        if any(fits) and args[0].ndim == 2:
            ids = args[0].sort(1).values
            clashes.append(int(((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] > 0)).sum()))

    with contextlib.ExitStack() as stack:
        for layer in submodules(model):
            if {"num_patches_per_side", "patch_size"} <= vars(layer).keys() and "position_embedding" in layer._modules:
                stack.enter_context(layer.register_forward_pre_hook(see_pixels, with_kwargs=True))
                stack.enter_context(layer.position_embedding.register_forward_pre_hook(see_ids))
        yield


def unseen_columns(trainer: Trainer, rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Returns the columns that hold media, where no prompt has any and no reward function takes them."""
    has_own_way = any(getattr(trainer, name, None) for name in ("rollout_func", "environments", "tools"))
    if has_own_way or not hasattr(vars(trainer).get("processing_class"), "image_processor"):
        return []
    if any(sample_of(row.get("prompt"), []).kinds for row in rows):
        return []
    excused = {"prompt", "image", "images", *columns_in_other_use(trainer)}
    return sorted({each.name for row in rows for each in columns_of_media(row) if each.kind != "audio"} - excused)
