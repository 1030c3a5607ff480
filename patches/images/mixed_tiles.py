"""LFM2-VL's image processor tiles images of one size together, and deals the tiles back in the wrong order."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams.subject import built_on

_PROCESSOR = "transformers.models.lfm2_vl.image_processing_lfm2_vl_fast:Lfm2VlImageProcessorFast"


def one_image_at_a_time(call: Call) -> object:
    if len(images := call.get("image")) == 1:
        return DECLINED
    acted(__name__)
    results = []
    for image in images.split(1):
        (single := call.copy()).set("image", image)
        results.append(single.run())
    return [tiles for result in results for tiles in result[0]], *results[0][1:]


FAULT = Fault(
    id="mixed-tiles",
    kind="wrong",
    trigger="Giving LFM2-VL two large images of one size in a batch, as every GRPO group does.",
    effect="LFM2-VL's images get each other's tiles, or their own in the wrong order.",
    remedy="Each image is tiled by itself.",
    affects={"transformers": ">=4.57,<5.1"},
    harms=built_on("lfm2_vl"),
    fixes=[Wrap(f"{_PROCESSOR}.crop_image_to_patches", split=one_image_at_a_time, needs=("image",))],
)
