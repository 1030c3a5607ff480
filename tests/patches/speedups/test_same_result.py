"""With the speed-ups, a step that really samples draws the same tokens, and has the same gradient."""

import functools
import gc
import re

import pytest

pytest.importorskip("trl")

import hypothesis
import torch
from hypothesis import strategies as st
from stacks import affected, slow_before_5

import vlfix
from vlfix._engine import disabled, registry
from vlfix._lab.case import relative_gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import EOS, FIRST_WORD
from vlfix._lab.installed_trl import TAKES_IMAGE_LISTS, has_trl
from vlfix._lab.models import build, logits, rollout
from vlfix._lab.samples import ImageGrid, padded, samples
from vlfix._lab.steps.plan import Plan, reward_of
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.written import WrittenStep, dataset

pytestmark = pytest.mark.skipif(not affected("shared-prompt"), reason="the speed-ups need TRL 0.20")
SPEEDUPS = [fault.id for fault in registry.faults() if fault.kind == "speed-up"]
LOSSES = (
    ["grpo", "bnpo", "dr_grpo"] + ["dapo"] * has_trl(">=0.22") + ["cispo", "sapo", "luspo", "vespo"] * has_trl(">=1")
)
SIZES = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}


def run(speedups, family, counts=(1, 1), attention=None, prepare=lambda _: None, **settings):
    """The tokens, each step's gradient, and the tokens that went through a decoder layer."""
    vlfix.undo()
    vlfix.apply(strict=True, speedups=speedups)
    torch.manual_seed(0)
    model, work = build(family, attention), []
    mlp = next(part for name, part in model.named_modules() if name.endswith("0.mlp") and "vis" not in name)
    mlp.register_forward_pre_hook(lambda _, inputs: work.append(inputs[0].shape[:2].numel()))
    ends = {"suppress_tokens": list(range(3, FIRST_WORD)), "sequence_bias": [[[EOS], 3.0]]}  # so that lengths differ
    settings = SIZES | {"generation_kwargs": ends} | settings
    step = WrittenStep(family, dataset(counts), model=model, is_steered=False, **settings)
    prepare(step.trainer)
    return step.run().batch["completion_ids"].tolist(), torch.cat(step.gradients), sum(work)


def with_a_tie(completion_ids, row, **_):
    return [reward * number for reward, number in zip(reward_of(completion_ids), row, strict=True)]


def work_saved(*args, is_drawn=False, **options):
    (tokens, right, whole), (drawn, found, less) = (run(is_on, *args, **options) for is_on in (False, True))
    if is_drawn and not right.any():  # every group is tied by chance, so this example shows too little to count
        assert drawn == tokens and not found.any()
        hypothesis.reject()
    assert drawn == tokens and right.norm() > 0 and relative_gap(found, right) < 1e-5
    return whole / less


@slow_before_5
@hypothesis.settings(max_examples=10)
@hypothesis.given(
    family=st.sampled_from(present("qwen2_5_vl", "qwen3_vl", "idefics3", "gemma3", "llava")),
    ties=st.booleans(),
    counts=st.sampled_from([(1, 1), (2, 1), (0, 2)] if TAKES_IMAGE_LISTS else [(1, 1)]),
    attention=st.sampled_from(["sdpa", "eager"]),
    adapters=st.sampled_from([None, "text", "all"]),
    reentrant=st.sampled_from([None, False, True]),
    loss_type=st.sampled_from(LOSSES),
    beta=st.sampled_from([0.0, 0.1]),
    split=st.sampled_from([(4, 2, 2), (2, 2, 4), (4, 4, 2), (8, 1, 1), (1, 8, 8)]),
    num_iterations=st.sampled_from([1, 2]),
)
def test_any_settings(family, reentrant, split, ties, **settings):
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation")
    settings |= dict(zip(names, split, strict=True)) | {"gradient_checkpointing": reentrant is not None}
    settings |= {"gradient_checkpointing_kwargs": {"use_reentrant": bool(reentrant)}}
    assert work_saved(family, is_drawn=True, max_steps=2, reward=with_a_tie if ties else reward_of, **settings) > 1.1


@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.slow
def test_every_loss_type(loss_type):
    assert work_saved("qwen2_5_vl", loss_type=loss_type) > 1.1
    assert ("grouped-rows" in disabled.reasons) is (loss_type == "bnpo")


def with_dropout(trainer):
    for part in trainer.model.modules():
        if hasattr(part, "attention_dropout"):
            part.attention_dropout = 0.3


def with_its_own_loss(trainer):
    stock = trainer.compute_loss
    trainer.compute_loss = lambda *args, **kwargs: stock(*args, **kwargs).exp()


def with_a_wrapped_loss(trainer):
    stock = trainer.compute_loss

    @functools.wraps(stock)
    def with_a_term(model, inputs, **kwargs):
        return stock(model, inputs, **kwargs) + stock(model, inputs | {"advantages": inputs["advantages"] * 0 + 1})

    trainer.compute_loss = with_a_term


def with_its_own_attention(trainer):
    attention = trainer.model.model.language_model.layers[0].self_attn
    stock = attention.forward
    attention.forward = lambda hidden_states, **kwargs: stock(hidden_states.roll(1, 1), **kwargs)


def with_a_shut_projector(trainer):
    """Unequal images then give equal embeddings, and unequal gradients."""
    trainer.model.model.multi_modal_projector.linear_2.weight.data.zero_()
    first = trainer.train_dataset[0]["prompt"]
    trainer.train_dataset = trainer.train_dataset.map(lambda _: {"prompt": first})


@pytest.mark.parametrize(
    ("options", "speedup", "why"),
    [
        ({"prepare": with_dropout, "top_entropy_quantile": 0.5, "loss_type": "grpo"}, "shared-prompt", "dropout"),
        ({"neftune_noise_alpha": 5.0}, "shared-prompt", "NEFTune"),
        ({"prepare": with_a_wrapped_loss, "loss_type": "grpo", "reward": with_a_tie}, "zero-advantages", "of its own"),
        ({"prepare": with_its_own_attention}, "shared-prefill", "another library"),
        ({"prepare": with_its_own_loss, "loss_type": "grpo"}, "grouped-rows", "a loss of its own"),
        ({"top_entropy_quantile": 0.5, "loss_type": "grpo"}, "grouped-rows", "top_entropy_quantile"),
        ({"loss_type": "bnpo"}, "grouped-rows", "loss_type"),
        ({"beta": 0.1}, "zero-advantages", "KL term"),
        (
            {"prepare": with_its_own_loss, "loss_type": "grpo", "reward": with_a_tie},
            "zero-advantages",
            "a loss of its own",
        ),
        ({"prepare": with_its_own_attention}, "finished-rows", "another library"),
    ],
)
@slow_before_5
def test_it_is_disabled_and_says_why(options, speedup, why):
    work_saved("llava", **options)
    assert why in vlfix.status()[speedup].reason
    assert "disabled" not in vlfix.status()["shared-preprocessing"].reason


def test_equal_embeddings_of_unequal_images_are_not_shared():
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    assert work_saved("llava", prepare=with_a_shut_projector, **sizes) > 1.1


def test_a_family_that_is_not_proved_is_left_alone():
    def gradient(speedups):
        vlfix.apply(strict=True, speedups=speedups)
        return take_step(Plan("mllama", ["s"])).gradient.values()

    assert all(map(torch.equal, *map(gradient, (False, True))))
    assert all("not proved" in vlfix.status()[name].reason for name in SPEEDUPS if name != "grouped-rows")


def test_one_cause_gets_one_line_and_the_end_gives_the_share_that_was_spared(caplog):
    with caplog.at_level("INFO", "vlfix"):
        work_saved("llava", prepare=with_its_own_attention)
        assert sum("another library" in record.message for record in caplog.records) == 1
        caplog.clear()
        times_fewer = work_saved("llava")
    ((tokens, images),) = re.findall(r"left (\d+)% of the tokens and (\d+)% of the images", caplog.text)
    assert abs(int(tokens) / 100 - (1 - 1 / times_fewer)) < 0.05 and 50 <= int(images) <= 75


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo"])
def test_a_prompt_is_run_once_for_micro_batches_of_one_row(loss_type):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "gradient_checkpointing": True}
    sizes |= {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    assert work_saved("qwen2_5_vl", loss_type=loss_type, **sizes) > 2


def test_a_step_whose_rows_are_all_tied_leaves_zeros_for_adam():
    def weights(speedups):
        vlfix.apply(strict=True, speedups=speedups)
        turns = iter([1.0, 0.0, 1.0])

        def reward(completion_ids, **_):
            counts = next(turns)
            return [each * counts for each in reward_of(completion_ids)]

        options = {"learning_rate": 1e-3, "adam_epsilon": 1e-3, "lr_scheduler_type": "constant", "loss_type": "grpo"}
        model = WrittenStep("llava", reward=reward, max_steps=3, **options).run().trainer.model
        pairs = zip(model.parameters(), build("llava").parameters(), strict=True)
        return torch.cat([(after - before).detach().flatten() for after, before in pairs])

    assert relative_gap(*map(weights, (False, True))) < 1e-3 and vlfix.status()["zero-advantages"].acted


def test_a_run_leaves_no_hook_on_the_model():
    def hooks(speedups):
        vlfix.apply(strict=True, speedups=speedups)
        model = WrittenStep("llava", gradient_checkpointing=True).run().trainer.model
        gc.collect()
        return [
            (len(part._forward_hooks), len(part._forward_pre_hooks), "layers" in vars(part)) for part in model.modules()
        ]

    assert hooks(False) == hooks(True)


def test_a_call_outside_a_trainer_keeps_its_bits_and_its_work():
    batch, shapes = padded(samples("qwen2_5_vl", [2, ImageGrid(), 3]) * 3), []

    def results(speedups):
        vlfix.apply(speedups=speedups)
        model = build("qwen2_5_vl").eval()
        for part in (model.model.visual.patch_embed, model.model.language_model.layers[0].mlp):
            part.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
        return logits(model, batch), rollout(model, batch)[1]

    assert all(map(torch.equal, *map(results, (False, True))))
    assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :]


@pytest.mark.parametrize(
    "choose", [{}, {"speedups": True, "skip": SPEEDUPS}, {"speedups": True, "only": ["hook-leak"]}]
)
def test_they_are_off_unless_asked_for(choose):
    report = vlfix.apply(**choose)
    assert {report[name].state for name in SPEEDUPS} == {"skipped"}


def test_the_variable_and_undo(monkeypatch):
    monkeypatch.setenv("VLFIX_SPEEDUPS", "1")
    tower = type(build("llava").model.vision_tower)
    stock = vars(tower)["forward"]
    states = functools.partial(map, lambda name: vlfix.status()[name].state, SPEEDUPS)
    vlfix.apply()
    assert set(states()) == {"applied"} and vars(tower)["forward"] is not stock
    vlfix.undo()
    assert set(states()) == {"skipped"} and vars(tower)["forward"] is stock
