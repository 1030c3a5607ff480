"""The probe of patch-positions."""

from collections.abc import Iterator

import torch

from vlfix._lab import families
from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import TILED, present
from vlfix._lab.models import Hardware, build
from vlfix._seams.upstream import Tensor


def patch_ids(family: str, side: int, dtype: str, height: int, width: int) -> Tensor:
    """Returns the position ids of an image of `height` by `width` patches, in a tower with `side` patches a side."""
    settings = families.config(family).vision_config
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


def cases() -> Iterator[Case]:
    for family in present(*TILED):
        yield case(_full_tile, family, 32, "float32")
        yield case(_full_tile, family, 27, "bfloat16")
