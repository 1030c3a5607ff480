"""From TRL 1.21, a subclass's sampling method may choose, move and rebuild its rows. Each keeps its own media."""

import dataclasses
import functools
import itertools

import pytest
from stacks import has

if not has(trl=">=1.21"):
    pytest.skip("needs a GRPOTrainer whose batches carry lists of images", allow_module_level=True)

from chunking import CHUNKS, chunking, copied, first_logps, sampling_error
from PIL import ImageOps
from sampling import sampled

import vlfix
from vlfix._lab.case import TOLERANCE
from vlfix._lab.steps.cases import keep_only_for_a_reference
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import run_around

PLANS = {
    "videos": Plan("qwen2_5_vl", ["v", "v"], source="messages"),
    "videos under one question": Plan("qwen2_5_vl", ["v", "v"], source="messages", has_one_question=True),
    "a video and an image": Plan("qwen2_5_vl", ["v", "s"], source="messages"),
    "mllama": Plan("mllama", ["s", "w"]),
    "mixed tiles": Plan("llava_onevision", ["sw", "-"]),
}


def error_of(plan, *arguments):
    return sampling_error(plan, *arguments, before_the_reference=lambda: keep_only_for_a_reference(plan.family))


CHOICES = itertools.product(PLANS, ["super", "copy"], CHUNKS)
ALWAYS = [("videos", "super", "halves"), ("videos under one question", "copy", "reversed")]


@pytest.mark.parametrize(("name", "way", "chunks"), sampled(CHOICES, 1, always=ALWAYS))
def test_rows_that_it_has_chosen(patched, name, way, chunks):
    assert error_of(PLANS[name], way, CHUNKS[chunks]) < TOLERANCE


REBUILT = [
    *itertools.product(["a video and an image", "videos under one question"], ["super"], CHUNKS),
    *itertools.product(["mllama"], ["super", "copy"], CHUNKS),
    ("videos", "copy", "whole"),
]


@pytest.mark.parametrize(("name", "way", "chunks"), sampled(REBUILT, 0, always=[("mllama", "super", "reversed")]))
def test_rows_that_it_has_rebuilt(patched, name, way, chunks):
    assert error_of(PLANS[name], way, CHUNKS[chunks], copied) < TOLERANCE


@pytest.mark.parametrize("way", sampled([("super",), ("copy",)], 0, always=[("copy",)]))
def test_it_samples_from_the_images_that_it_has_edited(patched, way):
    plan = PLANS["mllama"]

    def inverted(row):
        return list(map(ImageOps.invert, row))

    seen_as = dataclasses.replace(plan, images=[inverted(part["image"] for part in plan.media(row)) for row in (0, 1)])
    assert error_of(plan, way, CHUNKS["halves"], inverted, seen_as) < TOLERANCE


UNKNOWN = itertools.product(["videos", "a video and an image"], ["copy", "*args"], ["halves", "reversed"])


@pytest.mark.parametrize(("name", "way", "chunks"), sampled(UNKNOWN, 0, always=[("videos", "*args", "reversed")]))
def test_a_video_that_cannot_be_traced_stops_the_run(name, way, chunks):
    assert error_of(PLANS[name], way, CHUNKS[chunks], copied) > 100 * TOLERANCE
    vlfix.apply(strict=True)
    with pytest.raises(ValueError, match="would sample a row without its `pixel_values_videos`"):
        error_of(PLANS[name], way, CHUNKS[chunks], copied)


def test_a_method_that_brings_the_videos_itself_keeps_its_bits():
    plan = Plan("qwen2_vl", ["v", "v"], source="messages")

    def bring_the_videos(trainer):
        processor = trainer.processing_class

        def generate(stock, input_ids, **inputs):
            row = int(plan.question(1) in processor.decode(input_ids[0]))
            encoded = processor.video_processor([plan.media(row)[0]["video"]] * len(input_ids), return_tensors="pt")
            inputs["mm_token_type_ids"] = 2 * (input_ids == processor.video_token_id)
            return stock(input_ids=input_ids, **inputs, **encoded)

        run_around(trainer.model, "generate", generate)

    fork = dataclasses.replace(plan, subclass=functools.partial(chunking, "*args", CHUNKS["halves"], copied))
    stock, _ = first_logps(fork, bring_the_videos)
    vlfix.apply(strict=True)
    assert first_logps(fork, bring_the_videos)[0].equal(stock)
