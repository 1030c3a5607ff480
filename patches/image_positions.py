"""`get_rope_index` misplaces still images.

Qwen2.5-VL multiplies an image's time row by the video pace. GLM-4V's first release gives every row of a batch the
first row's grids.
"""

from vlfix._fault import EachClass, Fault

from ._models import takes
from ._mrope import by_the_rule, follows_the_rule

FAULT = Fault(
    id="image-positions",
    effect="Image tokens get wrong M-RoPE positions in Qwen2.5-VL or GLM-4V.",
    remedy="Their positions come from the M-RoPE rule.",
    affects={"transformers": ">=4.53,<4.53.2 or >=5.3,<5.5.4"},
    upstream=["https://github.com/huggingface/transformers/issues/45325"],
    fixes=[
        EachClass(
            "get_rope_index",
            where=lambda cls: follows_the_rule(cls) and takes(cls, "get_rope_index", "second_per_grid_ts"),
            around=by_the_rule,
            only_on={"transformers": ">=5"},
        ),
        EachClass(
            "get_rope_index",
            where=lambda cls: cls.__name__ == "Glm4vModel" and follows_the_rule(cls),
            around=by_the_rule,
            only_on={"transformers": ">=4.53,<5"},
        ),
    ],
    probe="positions:of_images",
)
