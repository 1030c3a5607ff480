"""Hunyuan gives each image a position from its number, and counts on from one row into the next."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, EachClass, Fault
from vlfix._seams.models import is_built_in, names_used


def row_by_row(call: Call) -> object:
    import torch

    kinds, grids, mask = call.get("mm_token_type_ids"), call.get("image_grid_thw"), call.get("attention_mask")
    if kinds is None or grids is None or len(kinds) == 1:
        return DECLINED
    is_image = (kinds == 1).long()
    counts = (is_image.diff(dim=1, prepend=is_image[:, :1] * 0) > 0).sum(1).tolist()
    if sum(counts) != len(grids) or (mask is not None and mask.shape != kinds.shape):  # stock says what is wrong
        return DECLINED
    acted(__name__)
    results = []
    for row, row_grids in enumerate(grids.split(counts)):
        single = call.copy()
        single.set("image_grid_thw", row_grids)
        for name in ("input_ids", "mm_token_type_ids", "attention_mask")[: 2 if mask is None else 3]:
            single.set(name, call.get(name)[row : row + 1])
        results.append(single.run())
    positions, offsets = zip(*results, strict=True)
    return torch.cat(positions, 1), torch.cat(offsets)


def _numbers_its_images(cls: type) -> bool:
    return is_built_in(cls) and {"image_index", "num_mrope_axes"} <= names_used(cls, "get_rope_index")


FAULT = Fault(
    id="image-numbering",
    kind="wrong",
    trigger="Running Hunyuan-VL on more than one row.",
    effect="In Hunyuan-VL, an image's position depends on how many images the rows before it have.",
    remedy="Each row's images are numbered from 0.",
    affects={"transformers": ">=5.10"},
    fixes=[
        EachClass(
            "get_rope_index",
            where=_numbers_its_images,
            expects={"hunyuan_vl.HunYuanVLModel": ">=5.10"},
            split=row_by_row,
        )
    ],
)
