"""The Idefics line's vision tower looks up the wrong position for its patches.

It sorts fractional coordinates into buckets. Some releases shrink the fractions, so that ids run 0, 0, 1, 2; later
ones round them to half precision. Patch i of n belongs in bucket i * side // n, which integers give exactly.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.models import Overlay, names_beneath, stands_in_for_a_built_in, takes
from vlfix._seams.upstream import Tensor


def _exact_ids(visible: Tensor, side: int) -> Tensor:
    import torch

    def buckets(line: Tensor) -> Tensor:
        return torch.arange(line.shape[1], device=line.device) * side // line.sum(1, keepdim=True).clamp(min=1)

    ids = buckets(visible[:, :, 0])[:, :, None] * side + buckets(visible[:, 0])[:, None]
    return (ids * visible).flatten(1)


class _Table(Overlay):
    def __call__(self, stock: Tensor) -> Tensor:
        acted(__name__, stock != self.ids.to(stock.device))
        return self._beneath(self.ids.to(stock.device))


def use_exact_ids(call: Call) -> None:
    layer = call.instance
    ids = _exact_ids(call.get("patch_attention_mask").bool(), layer.num_patches_per_side)
    call.set("self", Overlay(layer, position_embedding=_Table(layer.position_embedding, ids=ids)))


def in_half_precision(call: Call) -> None:
    if call.get("pixel_values").element_size() < 4:
        use_exact_ids(call)


_EXPECTED = {"idefics3.Idefics3VisionEmbeddings": ">=4.55", "smolvlm.SmolVLMVisionEmbeddings": ">=4.55"}


def _sorts_patches(cls: type) -> bool:
    if not takes(cls, "forward", "pixel_values", "patch_attention_mask"):
        return False
    is_alike = {"bucketize", "num_patches_per_side", "position_embedding"} <= names_beneath(cls, "forward")
    return is_alike and stands_in_for_a_built_in(cls)


FAULT = Fault(
    id="patch-positions",
    kind="wrong",
    trigger="Giving Idefics2, Idefics3 or SmolVLM an image.",
    effect="Idefics2, Idefics3 and SmolVLM see a distorted image: patches get their neighbours' positions.",
    remedy="Patch position ids are computed in integers.",
    affects={"transformers": ">=4.55,<5.21"},
    fixes=[
        EachClass(
            "forward",
            where=_sorts_patches,
            expects=_EXPECTED,
            prepare=use_exact_ids,
            place=places.Forward.PATCH_POSITIONS,
            only_on={"transformers": ">=4.55,<5"},
        ),
        EachClass(
            "forward",
            where=_sorts_patches,
            expects=_EXPECTED,
            prepare=in_half_precision,
            place=places.Forward.PATCH_POSITIONS,
            only_on={"transformers": ">=5"},
        ),
    ],
)
