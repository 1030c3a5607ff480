"""From TRL 1.21, a subclass's sampling method may choose, move and rebuild its rows. Each keeps its own media."""

import dataclasses
import functools
import itertools

import pytest
from stacks import has

if not has(trl=">=1.21"):
    pytest.skip("needs a GRPOTrainer whose batches carry lists of images", allow_module_level=True)

import torch
from chunking import CHUNKS, TOKENS, chunking, copied, editing_the_ids, first_logps, sampling_error
from PIL import ImageOps
from sampling import sampled

import vlfix
from vlfix._lab.case import TOLERANCE, gap
from vlfix._lab.families.parts import FIRST_WORD
from vlfix._lab.steps.alone import Reference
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


def with_a_token_inside(ids):
    return [ids[0], FIRST_WORD, *ids[1:]]


def editing(plan, edit, has_names, chunks):
    return dataclasses.replace(plan, subclass=functools.partial(editing_the_ids, edit, has_names, CHUNKS[chunks]))


def edited_error(plan, has_names, chunks):
    """Measures against the model's own forward on one sample at a time, with the same token put in."""
    found, rows = first_logps(editing(plan, with_a_token_inside, has_names, chunks))
    keep_only_for_a_reference(plan.family)
    alone = Reference(plan)

    def with_that_token(stock, **inputs):
        shape = inputs["input_ids"].shape
        for name in [name for name, value in inputs.items() if getattr(value, "shape", None) == shape]:
            inputs[name] = torch.cat([inputs[name][:, :1], inputs[name]], 1)
        inputs["input_ids"][0, 1] = FIRST_WORD
        return stock(**inputs)

    run_around(alone.bare, "forward", with_that_token)
    order = [rows[place] for chunk in CHUNKS[chunks] for place in chunk]
    return gap(found, torch.stack([torch.cat([alone.logps_of(row, [token]) for token in TOKENS]) for row in order]))


WITH_VIDEOS = {
    **{name: PLANS[name] for name in ("videos", "a video and an image")},
    "a video and a text": Plan("qwen2_5_vl", ["v", "-"], source="messages"),
    "frames as images": Plan("internvl", ["v", "v"], source="messages"),
}
EDITED = list(itertools.product(WITH_VIDEOS, [True, False]))


@pytest.mark.parametrize(("name", "has_names"), sampled(EDITED, 0, always=[("videos", True)]))
def test_prompts_that_it_has_edited_in_their_places(patched, name, has_names):
    assert edited_error(WITH_VIDEOS[name], has_names, "whole") < TOLERANCE


MOVED = [(*case, chunks) for case in EDITED for chunks in ("halves", "reversed")]


@pytest.mark.parametrize(
    ("name", "has_names", "chunks"),
    sampled(MOVED, 0, always=[("videos", True, "halves"), ("videos", True, "reversed")]),
)
def test_a_video_whose_prompt_is_edited_and_moved_stops_the_run(name, has_names, chunks):
    if name == "frames as images":
        with pytest.raises(AttributeError, match="'list' object has no attribute 'shape'"):
            edited_error(WITH_VIDEOS[name], has_names, chunks)
    else:
        assert edited_error(WITH_VIDEOS[name], has_names, chunks) > 100 * TOLERANCE
    vlfix.apply(strict=True)
    with pytest.raises(ValueError, match="would sample a row without its `pixel_values"):
        edited_error(WITH_VIDEOS[name], has_names, chunks)


def test_a_method_that_takes_the_videos_out_of_its_prompts_keeps_its_bits():
    plan = PLANS["videos"]
    placeholder = plan.build()[1].video_token_id
    fork = editing(plan, lambda ids: [token for token in ids if token != placeholder], True, "halves")
    stock, _ = first_logps(fork)
    vlfix.apply(strict=True)
    assert first_logps(fork)[0].equal(stock)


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
