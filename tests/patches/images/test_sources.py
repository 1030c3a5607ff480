"""Every source of images, in every online trainer, against one sample at a time."""

import copy
import dataclasses

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from stacks import MEDIA, WITH_ONLINE_DPO, has, needs, slow_before_5

pytest.importorskip("trl")

import trl
from both_sides import assert_no_harm, steps_of, verdicts

import vlfix
from vlfix._lab.case import TOLERANCE, Unavailable
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.alone import Reference, checked_reference
from vlfix._lab.steps.judge import compare, judge
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.written import WrittenStep, dataset
from vlfix._seams.trainers.tickets import are_tickets
from vlfix.patches.images.image_options_probe import options_error

TRAINERS = ["GRPO", "RLOO"] + ["Distillation"] * has(trl=">=1.10")
SOURCES = ["column", "messages"] + ["rollout_func", "environment"] * has(trl=">=1.10")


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


@needs(trl=">=0.24")
@pytest.mark.parametrize("source", SOURCES[1:])
def test_videos_images_and_text_in_one_batch(patched, source):
    assert judge(Plan("qwen2_5_vl", ["v", "-", "sw"], source=source)).worst < TOLERANCE


@needs(trl=WITH_ONLINE_DPO)
@pytest.mark.parametrize(("family", "rows"), [("qwen2_5_vl", ["s", "w"]), ("idefics3", ["w", "s"])])
@slow_before_5
def test_online_dpo(patched, family, rows):
    assert judge(Plan(family, rows, "OnlineDPO", is_lora=True)).worst < TOLERANCE


@pytest.mark.parametrize("trainer", ["GRPO"] + ["OnlineDPO"] * has(trl=WITH_ONLINE_DPO))
def test_an_image_inside_each_prompt(patched, trainer):
    assert judge(Plan("qwen2_5_vl", ["s", "w"], trainer, "messages", is_lora=True)).worst < TOLERANCE


@needs(trl=WITH_ONLINE_DPO)
def test_online_dpo_with_a_model_type_that_it_does_not_know(patched):
    plan = Plan("llava", ["s", "w"], "OnlineDPO", is_lora=True)
    seen = take_step(plan, lambda trainer: setattr(trainer, "is_vision_model", False))
    assert compare(plan, seen, checked_reference(plan)).worst < TOLERANCE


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
    assert {are_tickets(batch[MEDIA]) for batch in batches_of(Plan(family, ["s", "w"]))} == {is_own}


@needs(trl=">=1.10")
def test_a_rollout_func_may_leave_the_images_out():
    def without_images(trainer):
        stock = trainer.rollout_func
        words = lambda turns: [turn | {"content": turn["content"][-1:]} for turn in turns]  # noqa: E731
        trainer.rollout_func = lambda prompts, own: stock(list(map(words, prompts)), own)

    plan = Plan("qwen2_5_vl", ["s", "w"], source="rollout_func")
    stock = take_step(plan, without_images)
    vlfix.apply(strict=True)
    assert all(value.equal(stock.gradient[name]) for name, value in take_step(plan, without_images).gradient.items())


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
    assert report["image-options" if has(trl=">=0.25") else "token-type-shift"].trainers[:2] == (
        "GRPOTrainer",
        "RLOOTrainer",
    )
    assert report["rotary-precision"].trainers == ()


@needs(trl=">=0.29.1")
def test_a_dataset_with_no_image_column(patched):
    assert WrittenStep("qwen2_5_vl", dataset((0, 0, 0, 0)).remove_columns("images")).run().loss_error() < TOLERANCE


@needs(trl=">=0.24")
def test_a_processors_own_error_reaches_the_user(patched, monkeypatch):
    def fail(*_, **__):
        raise OSError("the processor's own words")

    monkeypatch.setattr(type(tiny("llava_onevision")[1].image_processor), "__call__", fail)
    with pytest.raises(OSError, match="own words"):
        take_step(Plan("llava_onevision", ["s", "w"]))


@needs(trl=">=0.25")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("idefics3", {"do_image_splitting": False}, marks=needs(transformers=">=5")),
        ("qwen2_5_vl", {"image_std": (0.9, 0.9, 0.9)}),
    ],
)
def test_image_options_reach_the_loss(patched, family, options):
    assert options_error(family, "sw - t", options) < TOLERANCE


@needs(trl=">=1.10")
def test_an_option_that_changes_nothing_leaves_the_batch_alone():
    given = {"image_mean": tiny("llava")[1].image_processor.image_mean, "enable_thinking": False}
    plan = Plan("llava", ["s", "w"], settings={"chat_template_kwargs": given})
    case = verdicts(plan, steps_of(plan))
    assert case["stock"] == "right"
    assert_no_harm(case)


@needs(trl=">=0.24")
def test_a_processor_that_takes_no_blank_image_is_judged_by_its_real_output(patched, monkeypatch):
    from transformers.image_utils import make_flat_list_of_images

    cls = type(tiny("llava_onevision")[1].image_processor)
    stock = cls.__call__

    def picky(self, images, *args, **kwargs):
        if any(image.getextrema()[0] == (255, 255) for image in make_flat_list_of_images(images)):
            raise ValueError("this image is empty")
        return stock(self, images, *args, **kwargs)

    monkeypatch.setattr(cls, "__call__", picky)
    assert judge(Plan("llava_onevision", ["sw", "t"])).worst < TOLERANCE


@needs(trl=">=0.24")
def test_rows_that_trade_whole_tiles_stop_a_trainer():
    class Trading(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            ids = inputs["prompt_ids"].clone()
            marker = self.model.config.image_token_id
            half = (ids[0] == marker).nonzero()[:, 0].chunk(2)[0]
            ids[0, half], ids[1, -len(half) :] = 40, marker
            return super()._compute_loss(model, inputs | {"prompt_ids": ids})

    vlfix.apply(skip=["merger-mismatch"], strict=True)
    assert WrittenStep("idefics3", dataset((2, 2, 2, 2)), subclass=lambda _: Trading).run().loss_error() > TOLERANCE
    vlfix.apply(only=["merger-mismatch"], strict=True)
    assert WrittenStep("idefics3", dataset((2, 2, 2, 2))).run().loss_error() < TOLERANCE
    with pytest.raises(ValueError, match="image tiles"):
        WrittenStep("idefics3", dataset((2, 2, 2, 2)), subclass=lambda _: Trading).run()


@needs(trl=">=0.24,<1.21")
def test_a_subclasses_own_helper_may_have_the_name_that_trl_later_took(patched):
    def subclass(cls):
        return type("Own", (cls,), {"_get_image_inputs": lambda self: None})

    assert judge(Plan("qwen2_5_vl", ["s", "w"], subclass=subclass)).worst < TOLERANCE


@needs(transformers=">=5.4", trl=">=1.21")
@pytest.mark.parametrize("trainer", ["GRPO", "RLOO"])
def test_image_options_under_processor_kwargs_reach_the_rollout_and_the_loss(trainer):
    size = {"shortest_edge": 56 * 56, "longest_edge": 84 * 84}

    def with_that_size():
        model, processor = copy.deepcopy(tiny("qwen2_5_vl"))
        processor.image_processor.size = type(processor.image_processor.size)(**size)
        return model, processor

    options = {"processor_kwargs": {"size": size}}
    plan = Plan("qwen2_5_vl", ["s", "w"], trainer, settings={"chat_template_kwargs": options})
    with pytest.raises(TypeError, match="multiple values"):
        take_step(plan)
    vlfix.apply(strict=True)
    assert compare(plan, take_step(plan), Reference(dataclasses.replace(plan, maker=with_that_size))).worst < TOLERANCE
