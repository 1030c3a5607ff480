"""Every source of pictures, in every online trainer, against one sample at a time."""

import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from stacks import has, needs, slow_before_5

pytest.importorskip("trl")

import vlfix
from vlfix._lab.case import TOLERANCE, Unavailable
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan, picture
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.training import RecordingTrainer, dataset
from vlfix._seams.trainers.tickets import are_tickets

TRAINERS = ["GRPO", "RLOO"] + ["Distillation"] * has(trl=">=1.10")
SOURCES = ["column"] + ["messages"] * has(trl=">=0.25") + ["rollout_func", "environment"] * has(trl=">=1.10")


@needs(trl=">=0.24")
@settings(max_examples=12 if has(transformers=">=5") else 4)
@given(
    family=st.sampled_from(["qwen2_5_vl", "idefics3", "gemma3", "llava_onevision", "internvl"]),
    rows=st.lists(st.sampled_from(["-", "s", "w", "st", "v", "sv"]), min_size=2, max_size=3),
    trainer=st.sampled_from(TRAINERS),
    source=st.sampled_from(SOURCES),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_mix_of_rows(family, rows, trainer, source, flags):
    if source == "column" or family != "qwen2_5_vl":
        rows = [row.replace("v", "t") for row in rows]
    source = source if trainer == "GRPO" or source == "column" else "messages"
    is_lora, is_reentrant, has_one_question = flags
    vlfix.apply(strict=True)
    plan = Plan(family, rows, trainer, source, is_lora, is_reentrant, is_lora, has_one_question)
    try:
        assert judge(plan).worst < TOLERANCE
    except Unavailable:
        assume(False)


@needs(trl=">=1.10")
@pytest.mark.parametrize("source", ["messages", "rollout_func", "environment"])
def test_videos_pictures_and_text_in_one_batch(patched, source):
    assert judge(Plan("qwen2_5_vl", ["v", "-", "sw"], source=source)).worst < TOLERANCE


@needs(trl=">=0.23")
@pytest.mark.parametrize(("family", "rows"), [("qwen2_5_vl", ["s", "w"]), ("idefics3", ["w", "s"])])
@slow_before_5
def test_online_dpo(patched, family, rows):
    assert judge(Plan(family, rows, "OnlineDPO", is_lora=True)).worst < TOLERANCE


def batches_of(plan, edit=lambda batch: None):
    batches = []

    def prepare(trainer):
        stock = trainer.compute_loss
        trainer.compute_loss = lambda model, batch, **more: (
            batches.append(batch) or edit(batch) or stock(model, batch, **more)
        )

    take_step(plan, prepare)
    return batches


@pytest.mark.parametrize(("family", "is_own"), [("qwen2_5_vl", False), ("mllama", True)])
def test_a_family_that_trl_carries_keeps_its_pixels_in_the_batch(patched, family, is_own):
    assert {are_tickets(batch["pixel_values"]) for batch in batches_of(Plan(family, ["s", "w"]))} == {is_own}


@needs(trl=">=1.10")
def test_a_rollout_func_may_leave_the_pictures_out():
    def without_pictures(trainer):
        stock = trainer.rollout_func
        words = lambda turns: [turn | {"content": turn["content"][-1:]} for turn in turns]  # noqa: E731
        trainer.rollout_func = lambda prompts, own: stock(list(map(words, prompts)), own)

    plan = Plan("qwen2_5_vl", ["s", "w"], source="rollout_func")
    stock = take_step(plan, without_pictures)
    vlfix.apply(strict=True)
    assert all(value.equal(stock.gradient[name]) for name, value in take_step(plan, without_pictures).gradient.items())


@pytest.mark.parametrize("family", ["mllama", "paligemma"])
@slow_before_5
def test_verify_passes_the_own_route(patched, family):
    verifications = []
    take_step(Plan(family, ["s", "w"]), lambda trainer: verifications.append(vlfix.verify(trainer)))
    assert {verifications[0][name].verdict for name in ("alone", "image", "gradients")} == {"passed"}


@needs(trl=">=0.24")
def test_apply_verifies_another_trainer_too(capsys):
    report = vlfix.apply(verify=True)
    take_step(Plan("llava", ["s", "s"], "RLOO"))
    assert "vlfix: the first step" in capsys.readouterr().err
    assert report["token-type-shift"].trainers[:2] == ("GRPOTrainer", "RLOOTrainer")
    assert report["rotary-precision"].trainers == ()


@needs(trl=">=0.29.1")
def test_a_dataset_with_no_image_column(patched):
    assert RecordingTrainer("qwen2_5_vl", dataset((0, 0, 0, 0)).remove_columns("images")).run().loss_error() < TOLERANCE


def column_warnings(cell, with_image=False, **options):
    def columns(batch):
        rows = len(batch["row"])
        prompts = [[{"role": "user", "content": [{"type": "image"}] * with_image + [{"type": "text", "text": "Hi"}]}]]
        return (
            batch
            | {"prompt": prompts * rows, "extra": [cell] * rows}
            | ({"image": [picture(0, (16, 16))] * rows} if with_image else {})
        )

    data = dataset().select_columns("row").with_transform(columns)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        RecordingTrainer("llava", data, max_steps=2, **options).run()
    return [str(each.message) for each in caught if each.category is vlfix.VlfixWarning]


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        ([picture(0, (8, 8))], "pictures"),
        ("a b/c.JPG", "pictures"),
        (torch.zeros(4, 3, 8, 8), "videos"),
        ("c.mp4", "videos"),
    ],
)
@slow_before_5
def test_one_warning_for_a_column_that_the_model_never_sees(patched, cell, kind):
    (message,) = column_warnings(cell)
    assert f"`extra` holds {kind}" in message


@slow_before_5
def test_no_warning_for_a_column_with_another_use(patched):
    assert column_warnings("seen.png", with_image=True) == column_warnings("a png") == []
    assert column_warnings(picture(0, (8, 8)), reward=lambda extra, **_: list(map(float, range(len(extra))))) == []


@needs(trl=">=0.24")
def test_a_processors_own_error_reaches_the_user(patched, monkeypatch):
    def fail(*_, **__):
        raise OSError("the processor's own words")

    monkeypatch.setattr(type(tiny("llava_onevision")[1].image_processor), "__call__", fail)
    with pytest.raises(OSError, match="own words"):
        take_step(Plan("llava_onevision", ["s", "w"]))
