"""Collapsing needs no vLLM: the template's own ids are the reference."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stacks import needs

from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import noise_image
from vlfix.patches.vllm._placeholders import Placeholders

pytestmark = needs(transformers=">=5")
SIZES = st.sampled_from([(64, 64), (192, 64), (64, 128)])
TURNS = st.lists(
    st.lists(SIZES | st.sampled_from(["Hi", "\n", "\n\nso"]), min_size=1, max_size=3), min_size=1, max_size=2
)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3", "llava_onevision", "internvl"])
@settings(max_examples=10)
@given(turns=TURNS)
def test_any_layout_collapses_to_the_templates_ids(family, turns):
    processor = copy.deepcopy(tiny(family)[1])
    processor.tokenizer.add_tokens(["\n" * count for count in range(1, 7)])  # so that edges merge with the text
    turns = [[(64, 64)], *turns]
    images = [noise_image(0, part) for turn in turns for part in turn if isinstance(part, tuple)]
    parts = [[{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in turn] for turn in turns]
    text = processor.apply_chat_template([{"role": "user", "content": own} for own in parts], tokenize=False)
    expanded = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")["input_ids"]
    right = processor.tokenizer(text, add_special_tokens=False)["input_ids"]
    assert Placeholders(processor).collapse(expanded[0].tolist(), images, {}) == right


def test_ids_that_are_not_expanded_are_left_alone():
    processor = tiny("idefics3")[1]
    ids = processor.tokenizer(f"Hi{processor.image_token}")["input_ids"]
    assert Placeholders(processor).collapse(ids, [noise_image(0, (64, 64))], {}) is None
