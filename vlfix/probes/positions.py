"""Probes of token and patch positions, against values worked out by hand."""

import inspect
from collections.abc import Iterator

import torch

from . import _families
from ._case import Batch, Case, Model, Tensor, case, gap, refusal
from ._families import M_ROPE, TILED, present
from ._models import Hardware, build, logits, placed, rollout
from ._samples import Clip, Layout, Picture, padded, sample, samples, takes_kinds, two_prompts

_PICTURES: tuple[Layout, ...] = ([3, Picture(2, 3), 1, Picture(3, 1), 2], [4], [Picture(), 2])
_CLIPS: tuple[Layout, ...] = ([2, Clip(5, 1, 2, 0.75), 2], [1, Clip(4, 2, 1, 0.25), Clip(2, 2, 2, 3.0), 1])


def rope_index(model: Model, batch: Batch) -> Tensor:
    function = (model if hasattr(model, "get_rope_index") else model.model).get_rope_index
    names = inspect.signature(function).parameters
    return function(**placed({name: value for name, value in batch.items() if name in names}, model))[0]


def index_error(family: str, *layouts: Layout) -> float:
    rows = samples(family, *layouts)
    found = rope_index(build(family), padded(rows))
    return max(gap(found[:, index, -len(row.ids) :], row.positions[:, 0]) for index, row in enumerate(rows))


def _pictures(family: str) -> float:
    return index_error(family, *_PICTURES)


def of_images() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_pictures, family)


def _clips(family: str) -> float:
    return index_error(family, *_CLIPS)


def of_videos() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_clips, family)


def _left_to_the_model(family: str) -> float:
    batch = padded(two_prompts(family))
    right = logits(build(family), batch, position_ids=rope_index(build(family), batch))
    return gap(logits(build(family), batch)[:, -3:], right[:, -3:])


def in_training() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_left_to_the_model, family)


def _after_rollout(family: str, content: str) -> float:
    batch = sample(family, [2, Picture(3, 2), 3] if content == "image" else [7]).inputs
    model = build(family)
    rollout(model, padded(two_prompts(family)), 2)
    return gap(logits(model, batch), logits(build(family), batch))


def after_generate() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_after_rollout, family, "image")
        yield case(_after_rollout, family, "text")


def _types_left_out(family: str, content: str) -> float:
    batch = sample(family, [7]).inputs if content == "text" else padded(two_prompts(family))
    bare = {name: value for name, value in batch.items() if not name.endswith("token_type_ids")}
    if content == "rollout":
        return gap(rollout(build(family).eval(), bare, 2)[1], rollout(build(family).eval(), batch, 2)[1])
    return gap(logits(build(family), bare)[:, -3:], logits(build(family), batch)[:, -3:])


def without_token_types() -> Iterator[Case]:
    for family in [*filter(takes_kinds, present(*M_ROPE)), *present("gemma3")]:
        for content in ("image", "text", "rollout"):
            yield case(_types_left_out, family, content)


def _long_mask(family: str) -> float:
    batch = sample(family, [13]).inputs | {"attention_mask": torch.ones(1, 14).long()}
    return refusal(lambda: rope_index(build(family), batch), "attention_mask has 14", "input_ids has 13")


def with_a_long_mask() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_long_mask, family)


def _one_frame(family: str) -> float:
    """A video of one frame scores as the same pixels do in an image."""
    row = sample(family, [3, Picture(), 3])
    if family == "glm4v":  # its frames keep the image token, between a pair of video markers
        row.ids[2], row.ids[-3] = _families.OPEN_VIDEO, _families.CLOSE_VIDEO
    image = row.inputs | {"position_ids": row.positions}
    renamed = {"pixel_values": "pixel_values_videos", "image_grid_thw": "video_grid_thw"}
    video = {renamed.get(name, name): value for name, value in image.items()}
    if family != "glm4v":
        video["input_ids"] = image["input_ids"].masked_fill(image["input_ids"] == _families.IMAGE, _families.VIDEO)
    if "mm_token_type_ids" in video:
        video["mm_token_type_ids"] = 2 * video["mm_token_type_ids"]
    return gap(logits(build(family), video), logits(build(family), image))


def video_as_image() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_one_frame, family)


def patch_ids(family: str, side: int, dtype: str, height: int, width: int) -> Tensor:
    """The position ids of a picture of `height` by `width` patches, in a tower with `side` patches a side."""
    settings = _families.config(family).vision_config
    settings.image_size, settings.patch_size = side, 1
    kind = getattr(torch, dtype)
    layer = type(build(family).model.vision_model.embeddings)(settings).to(Hardware.device, kind)
    seen = []
    layer.position_embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0]))
    visible = torch.zeros(1, side, side, dtype=torch.bool, device=Hardware.device)
    visible[:, :height, :width] = True
    layer(torch.zeros(1, 3, side, side, dtype=kind, device=Hardware.device), visible)
    return seen[0][visible.flatten(1)]


def _full_tile(family: str, side: int, dtype: str) -> float:
    return gap(patch_ids(family, side, dtype, side, side), torch.arange(side * side))


def of_patches() -> Iterator[Case]:
    for family in present(*TILED):
        yield case(_full_tile, family, 32, "float32")
        yield case(_full_tile, family, 27, "bfloat16")
