"""The image processor resizes and normalises an image once for every completion, twice in each step.

It now gets the distinct rows' images. They are padded as all rows would be, since no size is missing among them.
"""

import re
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import sharing
from vlfix._seams.models import is_built_in
from vlfix.patches.speedups._repeats import Repeats, content_of

ID = "shared-preprocessing"
_BY_ROW = re.compile("(Idefics2|Idefics3|SmolVLM)ImageProcessor(Fast|Pil)?")
_BY_IMAGE = re.compile("(CLIP|Gemma3|Glm4v|Llava|LlavaNext|Qwen2VL|Siglip)ImageProcessor(Fast|Pil)?")


def _sizes(name: str, output: Any, images: list[int]) -> list[int]:
    """Returns how many leading entries of that output each row has, from how many images it has."""
    import numpy

    if name != "pixel_values" or "image_grid_thw" not in output:
        return images
    patches = iter(numpy.prod(numpy.asarray(output["image_grid_thw"]), -1).tolist())
    return [sum(next(patches, 0) for _ in range(count)) for count in images]


def process_distinct_rows(call: Call) -> object:
    scope, rows, cls = sharing.current(), call.get("images"), type(call.instance)
    processor = scope.trainer.processing_class if scope and scope.trainer else None
    if scope is None or call.instance is not getattr(processor, "image_processor", None):
        return call.run()
    is_by_row = bool(_BY_ROW.fullmatch(cls.__name__))
    if not is_built_in(cls) or not (is_by_row or _BY_IMAGE.fullmatch(cls.__name__)):
        disable(ID, f"{cls.__name__} is not proved")
        return call.run()
    if not isinstance(rows, list) or len(rows) < 2 or (is_by_row and not isinstance(rows[0], list)):
        return call.run()
    if not (repeats := Repeats(list(map(content_of, rows)))):
        return call.run()
    fewer, distinct = call.copy(), [rows[place] for place in repeats.distinct]
    fewer.set("images", distinct)
    output = fewer.run()
    images = [len(row) if isinstance(row, list | tuple) and not is_by_row else 1 for row in distinct]
    sizes = {name: _sizes(name, output, images) for name in output}
    if any(sum(sizes[name]) != len(value) for name, value in output.items()):
        disable(ID, f"with these settings, the output of {cls.__name__} cannot be told apart by row")
        return call.run()
    acted(__name__)
    scope.shared.add(ID)
    output.update({name: repeats.spread(value, sizes[name]) for name, value in output.items()})
    return output


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Sampling several completions of a prompt with an image.",
    effect="The image processor prepares an image once for each completion.",
    remedy="Each distinct image of a batch is prepared once.",
    affects=sharing.RELEASES,
    requires=sharing.REQUIRES,
    trainers=sharing.TRAINERS,
    fixes=[
        *sharing.FOLLOW,
        EachClass(
            "__call__",
            target="transformers.image_processing_utils:BaseImageProcessor",
            around=process_distinct_rows,
        ),
    ],
)
