"""With the speed-ups, a step that really samples draws the same tokens, and has the same gradient."""

import functools

import pytest

pytest.importorskip("trl")

import hypothesis
import torch
import transformers
from hypothesis import strategies as st
from stacks import affected, slow_before_5

import vlfix
from vlfix._engine import disabled, registry
from vlfix._lab.case import relative_gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import FIRST_WORD
from vlfix._lab.models import build, logits, rollout
from vlfix._lab.samples import ImageGrid, padded, samples
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.training import TAKES_IMAGE_LISTS, RecordingTrainer, dataset, has_trl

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
    settings = SIZES | {"generation_kwargs": {"suppress_tokens": list(range(3, FIRST_WORD))}} | settings
    trainer = RecordingTrainer(family, dataset(counts), model=model, scripted=False, **settings)
    prepare(trainer)
    return trainer.run().last_batch["completion_ids"].tolist(), torch.cat(trainer.recorder.steps), sum(work)


def work_saved(*args, **options):
    (tokens, right, whole), (drawn, found, less) = (run(is_on, *args, **options) for is_on in (False, True))
    assert drawn == tokens and right.norm() > 0 and relative_gap(found, right) < 1e-5
    return whole / less


@slow_before_5
@hypothesis.settings(max_examples=10)
@hypothesis.given(
    family=st.sampled_from(present("qwen2_5_vl", "qwen3_vl", "idefics3", "gemma3", "llava")),
    counts=st.sampled_from([(1, 1), (2, 1), (0, 2)] if TAKES_IMAGE_LISTS else [(1, 1)]),
    attention=st.sampled_from(["sdpa", "eager"]),
    adapters=st.sampled_from([None, "text", "all"]),
    reentrant=st.sampled_from([None, False, True]),
    loss_type=st.sampled_from(LOSSES),
    beta=st.sampled_from([0.0, 0.1]),
    split=st.sampled_from([(4, 2, 2), (2, 2, 4), (4, 4, 2), (8, 1, 1)]),
    num_iterations=st.sampled_from([1, 2]),
)
def test_any_settings(family, reentrant, split, **settings):
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation")
    settings |= dict(zip(names, split, strict=True)) | {"gradient_checkpointing": reentrant is not None}
    settings |= {"gradient_checkpointing_kwargs": {"use_reentrant": bool(reentrant)}}
    assert work_saved(family, max_steps=2, **settings) > 1.1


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
        ({"prepare": with_dropout}, "shared-prompt", "dropout"),
        ({"prepare": with_its_own_attention}, "shared-prefill", "another library"),
        ({"prepare": with_its_own_loss, "loss_type": "grpo"}, "grouped-rows", "a loss of its own"),
        ({"top_entropy_quantile": 0.5, "loss_type": "grpo"}, "grouped-rows", "top_entropy_quantile"),
        ({"loss_type": "bnpo"}, "grouped-rows", "loss_type"),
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


def test_layers_that_keep_their_keywords_from_attention_share_no_prompt():
    def gradient(speedups):
        vlfix.apply(strict=True, speedups=speedups)
        return torch.cat([part.flatten() for part in take_step(Plan("glm4v", ["s"])).gradient.values()])

    assert relative_gap(*map(gradient, (False, True))) < 1e-5
    assert ("no keywords" in vlfix.status()["shared-prompt"].reason) is transformers.__version__.startswith("4.53")


def test_a_folded_row_that_reaches_plain_attention_is_scored_again_unfolded():
    def with_a_hook(trainer):
        def forget(_, args, kwargs):
            return args, kwargs | {"vlfix_fold": None, "attention_mask": None} if "vlfix_fold" in kwargs else kwargs

        trainer.model.model.language_model.layers[1].self_attn.register_forward_pre_hook(forget, with_kwargs=True)

    work_saved("llava", prepare=with_a_hook)
    assert "keeps the shared layout" in vlfix.status()["shared-prompt"].reason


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
    layer = type(build("llava").model.language_model.layers[0])
    states = functools.partial(map, lambda name: vlfix.status()[name].state, SPEEDUPS)
    vlfix.apply()
    assert set(states()) == {"applied"} and "__call__" in vars(layer)
    vlfix.undo()
    assert set(states()) == {"skipped"} and "__call__" not in vars(layer)
