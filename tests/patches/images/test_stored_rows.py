"""Rows as people store and write them."""

import copy
from dataclasses import replace

import pytest

pytest.importorskip("trl")

from row_sets import as_a_dataset
from sampling import sampled
from stacks import has, needs

import vlfix
from vlfix._lab.case import TOLERANCE
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.stored import FORMS, NOT_FOR_JSON, STORES, stored_error

pytestmark = needs(trl=">=0.20")
GRID = [(form, store) for form in FORMS for store in STORES if store != "json" or form not in NOT_FOR_JSON]


@pytest.mark.parametrize(("form", "store"), sampled(GRID, 4, always=[(form, "arrow") for form in FORMS]))
def test_a_form_trains_as_the_clean_rows_do(patched, form, store):
    if (store == "stream" and not has(trl=">=1.20")) or (form == "one path in images" and not has(trl=">=0.24")):
        pytest.skip("this TRL refuses streams, or the column")
    assert stored_error("qwen2_5_vl", form, store) < TOLERANCE


def with_rows(plan, make):
    return replace(plan, dataset=as_a_dataset([{"row": row} | make(row) for row in range(len(plan.rows))]))


def asks(plan, row, *parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": plan.question(row)}]}]


@needs(transformers=">=4.57")
@pytest.mark.parametrize("column", ["videos", "video"])
@pytest.mark.parametrize("slots", [[], [{"type": "video"}]], ids=["no slot", "a slot"])
def test_a_column_of_videos(patched, column, slots):
    plan = Plan("qwen2_5_vl", ["v", "v"])

    def make(row):
        video = plan.media(row)[0]["video"]
        return {"prompt": asks(plan, row, *slots), column: [video] if column == "videos" else video}

    assert judge(with_rows(plan, make)).worst < TOLERANCE


def test_a_string_turn_before_the_turn_with_the_slot(patched):
    plan = Plan("llava", ["s", "w"])

    def step(written):
        def make(row):
            opening = [{"role": role, "content": written(role)} for role in ("system", "user", "assistant")]
            return {"prompt": opening + asks(plan, row, {"type": "image"}), "image": plan.media(row)[0]["image"]}

        return take_step(with_rows(plan, make)).loss

    mixed, clean = step(str), step(lambda text: [{"type": "text", "text": text}])
    assert all(logps.equal(clean[draw]) for draw, logps in mixed.items())


def test_text_alone_with_a_template_that_takes_only_parts(patched):
    def maker():
        model, processor = tiny("idefics3")
        processor = copy.deepcopy(processor)
        processor.chat_template = processor.chat_template.replace("m['content'] is string", "false")
        return model, processor

    plan = Plan("idefics3", ["-", "-"], maker=maker)
    assert (
        judge(with_rows(plan, lambda row: {"prompt": [{"role": "user", "content": plan.question(row)}]})).worst
        < TOLERANCE
    )


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        pytest.param("<turn>U:Hi", "conversational", marks=needs(trl=">=0.25")),
        ([{"role": "user", "content": "MARKER What is it?"}], "spells out the placeholder"),
    ],
)
def test_an_ambiguous_row_is_named(patched, prompt, words):
    plan = Plan("qwen2_5_vl", ["s", "s"])
    if isinstance(prompt, list):
        prompt = [
            turn | {"content": turn["content"].replace("MARKER", tiny(plan.family)[1].image_token)} for turn in prompt
        ]
    with pytest.raises(ValueError, match=f"vlfix: row 0 .*{words}"):
        take_step(with_rows(plan, lambda row: {"prompt": prompt, "image": plan.media(row)[0]["image"]}))


@needs(trl=">=0.24")
def test_a_row_that_stock_takes_reaches_the_rewards_as_stored():
    plan, seen = Plan("llava", ["s", "s"]), []

    def make(row):
        prompt = [{"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "Hi"}]}]
        return {"prompt": prompt, "images": [plan.media(row)[0]["image"]]}

    def note(trainer):
        trainer.reward_funcs = [
            lambda prompts, **_: [float(not seen.append(list(p[0]["content"][0]))) for p in prompts]
        ]

    vlfix.apply(only=["stored-rows"], strict=True)
    take_step(with_rows(plan, make), note)
    assert all("text" in keys for keys in seen) and seen and not vlfix.status()["stored-rows"].acted
