"""LFM2-VL's image processor tiles pictures of one size together, and deals the tiles back in the wrong order."""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams.subject import built_on

_PROCESSOR = "transformers.models.lfm2_vl.image_processing_lfm2_vl_fast:Lfm2VlImageProcessorFast"


def one_picture_at_a_time(call: Call) -> Any:
    if len(pictures := call.get("image")) == 1:
        return DECLINED
    results = []
    for picture in pictures.split(1):
        (single := call.copy()).set("image", picture)
        results.append(single.run())
    return [tiles for result in results for tiles in result[0]], *results[0][1:]


FAULT = Fault(
    id="mixed-tiles",
    kind="wrong",
    trigger="Giving LFM2-VL two large pictures of one size in a batch, as every GRPO group does.",
    effect="LFM2-VL's pictures get each other's tiles, or their own in the wrong order.",
    remedy="Each picture is tiled by itself.",
    affects={"transformers": ">=4.57,<5.1"},
    harms=built_on("lfm2_vl"),
    fixes=[Wrap(f"{_PROCESSOR}.crop_image_to_patches", split=one_picture_at_a_time, needs=("image",))],
)
