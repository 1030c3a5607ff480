"""The Idefics line's vision tower looks up the wrong position for its patches.

It sorts fractional coordinates into buckets. Some releases shrink the fractions, so that ids run 0, 0, 1, 2; later
ones round them to half precision. Patch i of n belongs in bucket i * side // n, which integers give exactly.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault

from ._models import Tensor, is_built_in, names_used, takes


def _exact_ids(visible: Tensor, side: int) -> Tensor:
    import torch

    def buckets(line: Tensor) -> Tensor:
        return torch.arange(line.shape[1], device=line.device) * side // line.sum(1, keepdim=True).clamp(min=1)

    ids = buckets(visible[:, :, 0])[:, :, None] * side + buckets(visible[:, 0])[:, None]
    return (ids * visible).flatten(1)


def with_exact_ids(call: Call) -> Any:
    layer = call.instance
    ids = _exact_ids(call.get("patch_attention_mask").bool(), layer.num_patches_per_side)
    table = layer.position_embedding
    hook = table.register_forward_pre_hook(lambda _, stock: (ids.to(stock[0].device),), prepend=True)
    try:
        return call.run()
    finally:
        hook.remove()


def in_half_precision(call: Call) -> Any:
    return with_exact_ids(call) if call.get("pixel_values").element_size() < 4 else call.run()


def _sorts_patches(cls: type) -> bool:
    if not is_built_in(cls) or not takes(cls, "forward", "pixel_values", "patch_attention_mask"):
        return False
    return {"bucketize", "num_patches_per_side", "position_embedding"} <= names_used(cls, "forward")


FAULT = Fault(
    id="patch-positions",
    effect="Idefics2, Idefics3 and SmolVLM see a distorted image: patches get their neighbours' positions.",
    remedy="Patch position ids are computed in integers.",
    affects={"transformers": ">=4.55,<5.21"},
    fixes=[
        EachClass("forward", where=_sorts_patches, around=with_exact_ids, only_on={"transformers": ">=4.55,<5"}),
        EachClass("forward", where=_sorts_patches, around=in_half_precision, only_on={"transformers": ">=5"}),
    ],
    probe="positions:of_patches",
)
