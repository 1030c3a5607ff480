"""Model inputs written by hand, with their M-RoPE positions worked out token by token."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from vlfix._lab import families
from vlfix._lab.case import Batch
from vlfix._lab.families import M_ROPE, TILED, has_trait
from vlfix._lab.families.parts import (
    CLOSE,
    CLOSE_VIDEO,
    FIRST_WORD,
    IMAGE,
    OPEN,
    OPEN_VIDEO,
    PAD,
    PATCH,
    RELEASE,
    TILE,
    TOKENS_PER_SECOND,
    VIDEO,
)
from vlfix._lab.models import noise
from vlfix._seams.upstream import Tensor


@dataclass(frozen=True)
class ImageGrid:
    """Sizes are in tokens. Families with a fixed tile ignore them."""

    height: int = 2
    width: int = 2


@dataclass(frozen=True)
class ClipGrid:
    frames: int = 3
    height: int = 1
    width: int = 2
    seconds: float = 1.0


Layout: TypeAlias = Sequence[int | ImageGrid | ClipGrid]
"""A sample from left to right. A number stands for that many words."""
PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "cross_attention_mask")


@dataclass
class LaidOutSample:
    family: str
    ids: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    places: list[tuple[int, int, int]] = field(default_factory=list)
    extras: dict[str, list[Tensor]] = field(default_factory=dict)

    @property
    def _next(self) -> int:
        return max(map(max, self.places), default=-1) + 1

    def say(self, *ids: int) -> None:
        start = self._next
        self.places += [(place, place, place) for place in range(start, start + len(ids))]
        self.ids += ids
        self.kinds += [0] * len(ids)

    def _show(self, token: int, kind: int, times: Sequence[int], height: int, width: int) -> None:
        start = self._next
        for time, row, column in itertools.product(times, range(height), range(width)):
            self.places.append((start + time, start + row, start + column))
            self.ids.append(token)
            self.kinds.append(kind)

    def _attach(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.extras.setdefault(name, []).append(value)

    def add_image(self, image: ImageGrid, seed: str) -> None:
        if has_trait(self.family, "cross-attention"):
            self._show(IMAGE, 1, [0], 1, 1)
            tiles = {"aspect_ratio_ids": torch.tensor([[2]]), "aspect_ratio_mask": torch.ones(1, 1, 2).long()}
            self._attach(pixel_values=noise(1, 1, 2, 3, TILE, TILE, seed=seed), **tiles)
            return
        self.say(OPEN)
        if self.family in M_ROPE:
            self._show(IMAGE, 1, [0], image.height, image.width)
            grid = torch.tensor([[1, 2 * image.height, 2 * image.width]])
            self._attach(pixel_values=noise(int(grid.prod()), 6 * PATCH**2, seed=seed), image_grid_thw=grid)
        else:
            self._show(IMAGE, 1, [0], 2, 2)
            self._attach(pixel_values=noise(1, 3, TILE, TILE, seed=seed))
        self.say(CLOSE)

    def add_clip(self, clip: ClipGrid, seed: str) -> None:
        grid = torch.tensor([[clip.frames, 2 * clip.height, 2 * clip.width]])
        pixels = noise(int(grid.prod()), 6 * PATCH**2, seed=seed)
        is_glm = has_trait(self.family, "video-markers")
        if is_glm and RELEASE < (4, 53, 2):  # this processor gives each frame a grid
            grid = torch.tensor([[1, 2 * clip.height, 2 * clip.width]] * clip.frames)
        self._attach(pixel_values_videos=pixels, video_grid_thw=grid)
        shots = [list(range(clip.frames))]
        if has_trait(self.family, "paced-video"):
            shots = [[int(frame * clip.seconds * TOKENS_PER_SECOND) for frame in range(clip.frames)]]
            self._attach(second_per_grid_ts=torch.tensor([clip.seconds]))
        elif not has_trait(self.family, "whole-clips"):  # the later families write each frame on its own
            shots = [[0]] * clip.frames
        self.say(*[OPEN_VIDEO] * is_glm)
        for times in shots:
            self.say(OPEN)
            self._show(IMAGE if is_glm else VIDEO, 2, times, clip.height, clip.width)
            self.say(CLOSE)
        self.say(*[CLOSE_VIDEO] * is_glm)

    @property
    def positions(self) -> Tensor:
        return torch.tensor(self.places).T[:, None]

    @property
    def inputs(self) -> Batch:
        """What the family's processor would return for this sample alone."""
        ids, kinds = torch.tensor([self.ids]), torch.tensor([self.kinds])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs |= {name: torch.cat(values) for name, values in self.extras.items()}
        if self.family in TILED and "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"][None]
        if has_trait(self.family, "token-types"):
            inputs["token_type_ids"] = kinds
        if has_trait(self.family, "cross-attention"):
            inputs["cross_attention_mask"] = kinds.cumsum(1)[:, :, None, None].repeat(1, 1, 1, 2)
        if self.family in M_ROPE and takes_kinds(self.family):
            inputs["mm_token_type_ids"] = kinds
        return inputs


def takes_kinds(family: str) -> bool:
    return (
        "mm_token_type_ids" in inspect.signature(families.part(family, "ForConditionalGeneration").forward).parameters
    )


def sample(family: str, layout: Layout, seed: int = 0) -> LaidOutSample:
    made = LaidOutSample(family)
    for index, piece in enumerate(layout):
        if isinstance(piece, ImageGrid):
            made.add_image(piece, f"{seed}.{index}")
        elif isinstance(piece, ClipGrid):
            made.add_clip(piece, f"{seed}.{index}")
        else:
            made.say(*(FIRST_WORD + (noise(piece, seed=f"{seed}.{index}") + 1) * 47).long().tolist())
    return made


def samples(family: str, *layouts: Layout) -> list[LaidOutSample]:
    return [sample(family, layout, seed) for seed, layout in enumerate(layouts)]


def _gathered(rows: Sequence[LaidOutSample]) -> dict[str, list[Tensor]]:
    gathered: dict[str, list[Tensor]] = {}
    for row in rows:
        for name, value in row.inputs.items():
            gathered.setdefault(name, []).append(value)
    return gathered


def _widened(value: Tensor, width: int, at_front: bool) -> Tensor:
    filler = value.new_full((1, width - value.shape[1], *value.shape[2:]), PAD)
    return torch.cat([filler, value] if at_front else [value, filler], 1)


def padded(rows: Sequence[LaidOutSample]) -> Batch:
    """Builds a batch with one sample to a row, padded on the left."""
    batch = {}
    for name, values in _gathered(rows).items():
        if name in PER_TOKEN or (name == "pixel_values" and rows[0].family in TILED):
            width = max(value.shape[1] for value in values)
            values = [_widened(value, width, at_front=name in PER_TOKEN) for value in values]
        batch[name] = torch.cat(values)
    return batch


def packed(rows: Sequence[LaidOutSample], position_rows: int = 3) -> Batch:
    """Packs all samples into one row, with no mask. Positions have one row (text), three (t, h, w) or all four."""
    batch = {name: torch.cat(values, int(name in PER_TOKEN)) for name, values in _gathered(rows).items()}
    del batch["attention_mask"]
    text = torch.cat([torch.arange(len(row.ids)) for row in rows])[None]
    spatial = torch.cat([row.positions for row in rows], -1)
    return batch | {"position_ids": {1: text, 3: spatial, 4: torch.cat([text[None], spatial])}[position_rows]}


def two_prompts(family: str) -> list[LaidOutSample]:
    # GLM-4V's unequal grids belong to image-positions.
    second = ImageGrid(2, 3) if has_trait(family, "video-markers") else ImageGrid()
    return samples(family, [2, ImageGrid(2, 3), 6], [1, second, 3])
