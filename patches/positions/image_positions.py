"""`get_rope_index` misplaces still images.

Qwen2.5-VL multiplies an image's time row by the video pace. GLM-4V's first release gives every row of a batch the
first row's grids.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, EachClass, ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.models import takes
from vlfix._seams.rope_index import has_plain_rope_index, recompute_positions


def place_images(call: Call) -> object:
    positions = recompute_positions(call)
    acted(__name__, positions is not DECLINED)
    return positions


FAULT = Fault(
    id="image-positions",
    kind="wrong",
    trigger="Giving Qwen2.5-VL an image, or GLM-4V a batch of images of different sizes.",
    effect="Image tokens get wrong M-RoPE positions in Qwen2.5-VL or GLM-4V.",
    remedy="Their positions come from the M-RoPE rule.",
    affects={"transformers": ">=4.53,<4.53.2 or >=5.3,<5.5.4"},
    errors=[
        ErrorPattern(
            "shape mismatch: value tensor of shape [3, 10] cannot be broadcast to indexing result of shape [3, 8]",
            inside=["modeling_glm4v.py"],
            near=["modeling_glm4v.py:get_rope_index"],
            sizes=lambda axes, *_: axes == 3,
        )
    ],
    upstream=["https://github.com/huggingface/transformers/issues/45325"],
    fixes=[
        EachClass(
            "get_rope_index",
            where=lambda cls: has_plain_rope_index(cls) and takes(cls, "get_rope_index", "second_per_grid_ts"),
            replace=place_images,
            place=places.RopeIndex.IMAGES,
            expects={"qwen2_5_vl.Qwen2_5_VLModel": ">=5"},
            only_on={"transformers": ">=5"},
        ),
        EachClass(
            "get_rope_index",
            where=lambda cls: cls.__name__ == "Glm4vModel" and has_plain_rope_index(cls),
            replace=place_images,
            place=places.RopeIndex.IMAGES,
            expects={"glm4v.Glm4vModel": ">=4.53"},
            only_on={"transformers": ">=4.53,<5"},
        ),
    ],
)
