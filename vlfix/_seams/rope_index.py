"""The M-RoPE rule, written once.

Text advances all three rows (time, height, width) by one. An image or a video adds each token's place in its grid
to the position at which it starts, and what follows goes on from the largest position used.
"""

import inspect
from collections.abc import Iterator
from typing import cast

from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED
from vlfix._seams.models import is_built_in, takes, token_id
from vlfix._seams.upstream import Config, Module, Tensor

TEXT, IMAGE, VIDEO = range(3)
POSITION_MODELS = {"qwen2_vl.Qwen2VLForConditionalGeneration": "<4.52", "qwen2_vl.Qwen2VLModel": ">=4.52"}
"""What `computes_positions` must pick."""
_PLAIN_ARGUMENTS = {"self", "input_ids", "mm_token_type_ids", "attention_mask", "kwargs"}
_PLAIN_ARGUMENTS |= {"image_grid_thw", "video_grid_thw", "second_per_grid_ts"}


class OtherRule(Exception):
    """The placeholders do not fill the grids as this rule expects."""


def computes_positions(cls: type) -> bool:
    """Says whether the class's `forward` is the one that turns ids and grids into positions."""
    return takes(cls, "get_rope_index", "image_grid_thw") and takes(cls, "forward", "position_ids", "image_grid_thw")


def has_grids(call: Call) -> bool:
    return call.get("image_grid_thw") is not None or call.get("video_grid_thw") is not None


def kinds_of(config: Config, ids: Tensor) -> Tensor:
    """Returns what `mm_token_type_ids` would hold."""
    is_image = cast(Tensor, ids == token_id(config, "image"))
    kinds = is_image.int()
    if (video := token_id(config, "video")) is not None:
        kinds = kinds.masked_fill(ids == video, VIDEO)
    opening, closing = token_id(config, "video_start"), token_id(config, "video_end")
    if opening is not None and closing is not None:  # GLM writes frames with the image token
        kinds = kinds.masked_fill(is_image & ((ids == opening).cumsum(-1) > (ids == closing).cumsum(-1)), VIDEO)
    return kinds


def _grids(grids: Tensor, merge: int) -> list[tuple[int, int, int]]:
    rows = [] if grids is None else grids.tolist()
    return [(frames, height // merge, width // merge) for frames, height, width in rows]


def _blocks(slots: Tensor, grids: list[tuple[int, int, int]], steps: list[float]) -> Iterator[tuple[int, Tensor]]:
    """Yields where each unbroken run of placeholders starts, and its tokens' offsets from that start."""
    import torch

    if sum(frames * height * width for frames, height, width in grids) != len(slots) or len(steps) < len(grids):
        raise OtherRule
    places, used = slots.numpy(), 0
    known: dict[tuple[int, int, int, float], Tensor] = {}
    for (frames, height, width), step in zip(grids, steps, strict=False):
        size = frames * height * width
        is_unbroken = places[used + size - 1] - places[used] == size - 1
        # Qwen3-VL and GLM-4V put a timestamp between frames, so each frame is a block of its own.
        runs, frames = (1, frames) if is_unbroken else (frames, 1)
        if (key := (frames, height, width, step)) not in known:
            axes = [(torch.arange(frames) * step).long(), torch.arange(height), torch.arange(width)]
            known[key] = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
        for _ in range(runs):
            first, used = int(places[used]), used + size // runs
            if places[used - 1] - first != size // runs - 1:
                raise OtherRule
            yield first, known[key]


def rope_index(model: Module, call: Call) -> tuple[Tensor, Tensor]:
    """Returns positions and deltas for the arguments of a `get_rope_index` call."""
    import torch

    ids, mask, kinds = call.get("input_ids"), call.get("attention_mask"), call.get("mm_token_type_ids")
    vision = model.config.vision_config
    kinds = (kinds_of(model.config, ids) if kinds is None else kinds).cpu()
    real = torch.ones(ids.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
    images = _grids(call.get("image_grid_thw"), vision.spatial_merge_size)
    videos = _grids(call.get("video_grid_thw"), vision.spatial_merge_size)
    steps = [1.0] * len(videos)
    if call.accepts("second_per_grid_ts"):
        seconds = call.get("second_per_grid_ts")
        steps = [vision.tokens_per_second * float(each) for each in (steps if seconds is None else seconds)]

    advance = (real & (kinds == TEXT)).long().flatten()
    offsets = torch.zeros(3, ids.numel(), dtype=torch.long)
    for kind, grids, paces in ((IMAGE, images, [1.0] * len(images)), (VIDEO, videos, steps)):
        for first, block in _blocks((real & (kinds == kind)).flatten().nonzero()[:, 0], grids, paces):
            offsets[:, first : first + block.shape[1]] = block
            advance[first + block.shape[1] - 1] = block[:, -1].max() + 1
    advance = advance.view(ids.shape)
    reached = advance.cumsum(1)
    positions = offsets.view(3, *ids.shape).add_(reached - advance)

    # Releases that take token types fill padding with 0 and count it out of the delta; earlier ones do neither.
    is_typed = call.accepts("mm_token_type_ids")
    deltas = reached[:, -1:] - (real.sum(1, keepdim=True) if is_typed else ids.shape[1])
    return positions.masked_fill_(~real, 0 if is_typed else 1).to(ids), deltas.to(ids.device)


def has_plain_rope_index(cls: type) -> bool:
    arguments = inspect.signature(vars(cls)["get_rope_index"]).parameters
    return is_built_in(cls) and "image_grid_thw" in arguments and set(arguments) <= _PLAIN_ARGUMENTS


def recompute_positions(call: Call) -> object:
    """Answers a `get_rope_index` call by the rule, and declines inputs that the rule does not cover."""
    vision = getattr(call.instance.config, "vision_config", None)
    is_other = hasattr(vision, "temporal_merge_size") or not hasattr(vision, "spatial_merge_size")
    if is_other or call.get("input_ids") is None or not has_grids(call):
        return DECLINED
    try:
        return rope_index(call.instance, call)
    except OtherRule:
        return DECLINED
