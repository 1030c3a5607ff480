import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stacks import has, needs, slow_before_5

pytest.importorskip("trl")

import vlfix
from vlfix._lab.case import gap, relative_gap
from vlfix._lab.families import TRAINED, present
from vlfix._lab.families.parts import FIRST_WORD, IMAGE
from vlfix._lab.models import count_hooks, in_tower
from vlfix._lab.steps.written import WrittenStep, dataset

FAMILIES = present(*TRAINED)


@pytest.mark.parametrize("adapters", [None, "all"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rollout_loss_and_reference_agree_with_each_sample_alone(patched, family, adapters):
    data = dataset((2, None, 1, 3) if has(trl=">=0.24") else (1, 1, 1, 1))
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    step = WrittenStep(family, data, adapters=adapters, beta=0.1, gradient_checkpointing=True, **sizes)
    step.trainer.processing_class.tokenizer.padding_side = "right"
    assert step.run().loss_error(with_rollout=True) < 1e-3
    base = step.reference()
    assert (
        max(gap(step.seen.reference[draw], base.of_the_base(row, draw)) for draw, row in step.seen.rows.items()) < 1e-3
    )
    assert step.trainer.processing_class.tokenizer.padding_side == "right"


@needs(trl=">=0.24")
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=5)
@given(
    st.tuples(*[st.sampled_from([None, 0, 1, 2])] * 4), st.sampled_from([1, 4, 8]), st.sampled_from(["image", "images"])
)
@pytest.mark.slow
def test_any_image_layout(patched, family, counts, micro_batch, column):
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 8 // micro_batch}
    assert WrittenStep(family, dataset(counts, column), **sizes).run().loss_error(with_rollout=True) < 1e-3


@needs(trl=">=1.20,<1.21")
def test_without_pixel_routing_rows_get_each_others_images():
    vlfix.apply(skip=["pixel-routing", "merger-mismatch"])
    assert WrittenStep("idefics3", dataset((2, 0, 2, 0))).run().loss_error() > 0.1


def last_gradient(family, adapters, **own):
    return WrittenStep(family, adapters=adapters, max_steps=2, **own).run().gradients[-1]


@pytest.mark.parametrize("adapters", [pytest.param(None, marks=pytest.mark.slow), "all"])
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointing_changes_no_gradient(patched, family, adapters):
    right = last_gradient(family, adapters)
    for reentrant in (False, True):
        options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        found = last_gradient(family, adapters, **options)
        assert relative_gap(found, right) < 1e-5


def test_where_stock_is_right_gradients_keep_their_bits():
    stock = WrittenStep("llava").run().gradients[0]
    vlfix.apply()
    assert WrittenStep("llava").run().gradients[0].equal(stock)


@slow_before_5
def test_a_hundred_steps_add_no_hook_and_spare_the_frozen_tower(patched):
    counts, tracked = [], []

    def reward(completions, **_):
        counts.append(count_hooks(trainer.model))
        return list(map(float, range(len(completions))))

    options = {"max_steps": 100, "max_completion_length": 1, "per_device_train_batch_size": 2}
    trainer = WrittenStep("idefics3", adapters="text", reward=reward, gradient_checkpointing=True, **options).trainer
    layer = next(module for name, module in trainer.model.named_modules() if in_tower(name) and name.endswith(".0"))
    layer.register_forward_pre_hook(lambda _, inputs: tracked.append(inputs[0].requires_grad))
    trainer.train()
    assert len(counts) == 100 and len(set(counts)) == 1
    assert set(tracked) == {False}


def test_the_marker_guard_joins_the_users_list_and_is_logged_once(patched, caplog):
    own = FIRST_WORD + 95
    for favourite in (own, IMAGE):
        step = WrittenStep(
            "qwen2_5_vl",
            favourite=favourite,
            max_steps=2,
            max_completion_length=2,
            generation_kwargs={"suppress_tokens": [own]},
        )
        caplog.clear()
        with caplog.at_level(logging.INFO, "vlfix"):
            assert favourite not in step.run().batch["completion_ids"]
        assert sum("vision markers" in message for message in caplog.messages) == 1
        assert step.trainer.generation_config.suppress_tokens == [own]


@needs(trl=">=0.20,<0.24")
def test_a_missing_image_is_refused_before_the_first_step(patched):
    step = WrittenStep("llava", dataset((1, 1, 1, None), "image"), per_device_train_batch_size=2)
    with pytest.raises(ValueError, match=r"some rows have none.*TRL 0\.24"):
        step.run()
    assert step.trainer.state.global_step == 0 and not step.seen.rollout


@needs(trl=">=0.20,<0.26")
def test_a_limit_that_only_drops_opening_words_is_allowed(patched):
    data = dataset().map(lambda row: {"prompt": [{"role": "system", "content": "x" * 40}, *row["prompt"]]})
    step = WrittenStep("llava", data, max_prompt_length=60)
    step.trainer.processing_class.tokenizer.truncation_side = "left"
    assert step.run().batch["prompt_ids"].shape[1] == 60


@needs(trl=">=0.20,<0.26")
def test_a_long_prompt_in_a_later_batch_is_refused_before_the_first_step(patched):
    step = WrittenStep("llava", dataset((1, 1)), max_prompt_length=20, per_device_train_batch_size=2)
    step.trainer.image_token_id = None  # as for a processor that does not name its image token
    with pytest.raises(ValueError, match="max_prompt_length=20 would cut"):
        step.run()
    assert not step.seen.rollout
