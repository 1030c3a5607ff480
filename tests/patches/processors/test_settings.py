"""A size, a pixel budget or a padding side counts, whichever way it was given, and is saved."""

import copy
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stacks import needs

import vlfix
from vlfix._lab import families
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import noise_image
from vlfix.patches.processors.pixel_budget_probe import CHECKPOINTS, LEAST, SAVED, loader, pixels_of

pytestmark = needs(transformers=">=4.49")
EDITS = {
    "max_pixels": lambda images, budget: setattr(images, "max_pixels", budget),
    "size": lambda images, budget: setattr(images, "size", {"shortest_edge": LEAST, "longest_edge": budget}),
    "in place": lambda images, budget: images.size.__setitem__("longest_edge", budget),
}
THEN = {
    "use": lambda images: pixels_of(images) and images,
    "pickle": lambda images: pixels_of(images) and pickle.loads(pickle.dumps(images)),
}


@settings(max_examples=20)
@given(
    family=st.sampled_from(list(CHECKPOINTS)),
    edits=st.lists(
        st.tuples(st.sampled_from(list(EDITS)), st.integers(3, 8), st.sampled_from(list(THEN))), min_size=1, max_size=3
    ),
)
def test_the_latest_budget_counts_and_is_read_without_vlfix(tmp_path_factory, family, edits):
    vlfix.apply(only=["pixel-budget"], strict=True)
    load = loader(family, folder := tmp_path_factory.mktemp("processor"))
    images = load()
    for way, side, then in edits:
        EDITS[way](images, budget := (28 * side) ** 2)
        images = THEN[then](images)
        assert 0.6 * budget < pixels_of(images) <= budget  # a side is rounded down to whole patches
    right = pixels_of(images)
    images.save_pretrained(folder)
    vlfix.undo()
    saved = json.loads((folder / "preprocessor_config.json").read_bytes())
    assert saved["size"]["longest_edge"] == saved.get("max_pixels", None) or saved.get("max_pixels") is None
    assert saved["size"]["longest_edge"] == budget and not any("vlfix" in key for key in saved)
    vlfix.apply(only=["pixel-budget"])
    assert pixels_of(load()) == right


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_a_processor_without_settings_keeps_its_output(tmp_path, family):
    stock = loader(family, tmp_path)()([noise_image(0, (448, 448))], return_tensors="pt")["pixel_values"]
    vlfix.apply(strict=True)
    images = loader(family, tmp_path)()
    assert images([noise_image(0, (448, 448))], return_tensors="pt")["pixel_values"].equal(stock)
    assert pixels_of(images) == SAVED


def patches_of(processor, **options):
    text = "<|vision_start|><|image_pad|><|vision_end|>"
    return len(
        processor(text=[text], images=[noise_image(0, (64, 64))], return_tensors="pt", **options)["pixel_values"]
    )


@pytest.mark.parametrize("way", ["attribute", "keyword", "images_kwargs"])
def test_a_budget_on_the_whole_processor(patched, way):
    processor, asked = families.processor("qwen2_5_vl"), {"max_pixels": 16**2}
    assert patches_of(processor) == 36
    if way == "attribute":
        processor.max_pixels = asked.pop("max_pixels")
    assert patches_of(processor, **({way: asked} if way == "images_kwargs" else asked)) == 16


@needs(transformers=">=4.57")
def test_an_images_budget_leaves_a_whole_clips_alone(patched):
    processor = copy.deepcopy(tiny("qwen3_vl")[1])
    before = dict(processor.video_processor.size)
    processor.max_pixels = 64**2
    assert processor.image_processor.to_dict()["size"]["longest_edge"] == 64**2
    assert {
        name: processor.video_processor.to_dict()["size"][name] for name in ("longest_edge",)
    }.items() <= before.items()


@pytest.mark.parametrize("owner", ["processor", "tokenizer"])
def test_a_padding_side_is_saved(patched, tmp_path, owner):
    processor = families.processor("llava")
    processor.tokenizer.padding_side = "right"
    del processor.tokenizer.init_kwargs["padding_side"]
    (processor if owner == "processor" else processor.tokenizer).padding_side = "left"
    processor.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_bytes())["padding_side"] == "left"


def test_a_later_side_on_the_tokenizer_wins(patched):
    processor = families.processor("llava")
    processor.padding_side = "right"
    processor.tokenizer.padding_side = "left"
    assert not processor(text=["A", "Longer"], padding=True)["attention_mask"][0][0]
