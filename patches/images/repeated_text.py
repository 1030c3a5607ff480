"""LFM2-VL's first processor writes the text between two images twice, as it expands their placeholders."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.subject import built_on


def one_image_at_a_time(call: Call) -> object:
    marker, texts, images = call.instance.image_token, call.get("text"), call.get("images")
    if all(len(row_images) < 2 for row_images in images):
        return call.run()
    acted(__name__)
    cuts = [text.split(marker) for text in texts]
    call.set("text", [before + marker for cut in cuts for before in cut[:-1]])
    call.set("images", [[image] for row_images in images for image in row_images])
    expanded = iter(call.run())
    return ["".join(next(expanded) for _ in cut[:-1]) + cut[-1] for cut in cuts]


FAULT = Fault(
    id="repeated-text",
    kind="wrong",
    trigger="Giving LFM2-VL several images in one sample.",
    setting="several images a row",
    effect="The text between two images stands in the sample twice.",
    remedy="Each placeholder is expanded by itself.",
    affects={"transformers": ">=4.57,<5.0"},
    harms=built_on("lfm2_vl"),
    fixes=[
        Wrap(
            "transformers.models.lfm2_vl.processing_lfm2_vl:Lfm2VlProcessor.expand_text_with_placeholders",
            around=one_image_at_a_time,
            needs=("text", "images"),
        )
    ],
)
