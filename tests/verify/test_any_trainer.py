"""`verify` passes right runs of any trainer, leaves their bits, and says what it has not checked."""

import os
import random

import numpy
import pytest
import torch
import transformers
from stacks import has, needs

if not has(trl=">=0.24"):
    pytest.skip("needs an SFTTrainer that takes images", allow_module_level=True)

from any_trainer import SCRATCH, Collator, packed, rows, trained, trainer_of, verified, with_verdict

import vlfix
from vlfix._lab.models import count_hooks
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.tool_calls import tool_step_error
from vlfix._verify.verdicts import how_to_patch

MADE = {"alone", "image", "gradients", "attention"}
KINDS = [
    "plain",
    "SFT",
    "fork",
    pytest.param("DPO", marks=needs(trl=">=0.29")),
    pytest.param("KTO", marks=needs(trl=">=1.10")),
]


def assert_passes(trainer, made=MADE):
    verification = verified(trainer)
    assert with_verdict(verification, "passed") >= made and not with_verdict(verification, "failed"), str(verification)
    assert not with_verdict(verification, "warning"), str(verification)
    return verification


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "family",
    ["qwen2_5_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "idefics3", "llava_onevision"))],
)
def test_a_right_run_passes(patched, family, kind):
    assert_passes(trainer_of(kind, family), MADE | {"rollout"} if kind == "fork" else MADE)


def augmenting(collate):
    """Its noise comes from a generator of its own, which an extra call would move on."""
    generator = torch.Generator().manual_seed(0)

    def noisy(examples):
        batch = collate(examples)
        return batch | {
            "pixel_values": batch["pixel_values"] + torch.randn(batch["pixel_values"].shape, generator=generator)
        }

    return noisy


def with_a_dummy_image(collate):
    def padded(examples):
        batch = collate([*examples, rows("plain")[0]])
        batch["attention_mask"][-1, 1:] = 0
        batch["labels"][-1] = -100
        return batch

    return padded


NEIGHBOURS = {
    "left padding": {"side": "left"},
    "augmentation": {"edit": augmenting},
    "reordered rows": {"edit": lambda collate: lambda examples: collate(examples[::-1])},
    "a pack": {"edit": lambda collate: lambda examples: packed(collate.processor, examples)},
    "an image in a later micro-batch": {
        "sizes": (None, None, None, (64, 64)),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    },
    "a dummy image": {"sizes": (None, (64, 64)), "edit": with_a_dummy_image},
    "NEFTune": {"neftune_noise_alpha": 20.0},
    "bf16": {"bf16": True},
    "LoRA, reentrant": {"is_lora": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "workers": {"dataloader_num_workers": 1},
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_right_run_keeps_its_bits(patched, name):
    def trace(verifies):
        trainer = trainer_of("plain", max_steps=2, **NEIGHBOURS[name])
        for layer in [module for module in trainer.model.modules() if hasattr(module, "attention_dropout")]:
            layer.attention_dropout = 0.1
        assert_passes(trainer) if verifies else trained(trainer)
        states = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        names = [sorted(vars(owner)) for owner in (trainer, *trainer.model.modules())]
        return [weight.tolist() for weight in trainer.model.parameters()], states, names, count_hooks(trainer.model)

    assert trace(True) == trace(False)


def test_an_optimizer_in_the_weights_hooks_takes_no_extra_step(patched):
    trainer, steps = trainer_of("plain"), []
    trainer.model.lm_head.weight.register_post_accumulate_grad_hook(steps.append)
    assert_passes(trainer)
    assert len(steps) == 1


def test_a_loss_that_a_hook_collects_keeps_its_bits(patched):
    def weights(verifies):
        trainer, outputs = trainer_of("plain"), []
        trainer.model.model.multi_modal_projector.register_forward_hook(lambda *hooked: outputs.append(hooked[2]))
        trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss + sum(each.mean() for each in outputs)
        assert_passes(trainer) if verifies else trained(trainer)
        return [weight.tolist() for weight in trainer.model.parameters()]

    assert weights(True) == weights(False)


def test_a_contrast_without_pixels_is_no_fault(patched):
    trainer = trainer_of("plain")
    trainer.compute_loss = lambda model, inputs, **_: (
        model(**inputs).loss - model(**inputs | {"pixel_values": None}).loss
    )
    assert_passes(trainer)


def test_a_loss_on_hidden_states(patched):
    def loss(model, inputs, **_):
        return model.model(**{name: value for name, value in inputs.items() if name != "labels"})[0].square().mean()

    trainer = trainer_of("plain")
    trainer.compute_loss = loss
    assert_passes(trainer)


def test_a_compiled_model(patched, monkeypatch):
    monkeypatch.setattr("os.environ", os.environ.copy())  # 4.x writes the back end there, for every later trainer
    assert_passes(trainer_of("plain", torch_compile=True, torch_compile_backend="eager", gradient_checkpointing=False))


@needs(trl=">=1.1")
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_each_turn_of_a_run_with_tools(patched, monkeypatch, is_spoilt):
    verifications, stock = [], transformers.Trainer.train

    def train(trainer):
        turns, generate = [], trainer.model.generate
        trainer.model.generate = lambda **options: (turns.append(True), generate(**options), turns.append(False))[1]
        layer = trainer.model.model.language_model.layers[0].mlp
        layer.register_forward_hook(lambda _, __, output: output * (1 + (is_spoilt and len(turns) == 3)))
        verifications.append(vlfix.verify(trainer, on_failure="warn"))
        return stock(trainer)

    monkeypatch.setattr(transformers.Trainer, "train", train)
    tool_step_error("qwen2_5_vl", "s w")
    assert verifications[0]["rollout"].verdict == ("failed" if is_spoilt else "passed")


def test_the_variable_arms_a_plain_trainer(monkeypatch, capsys):
    built_before = trainer_of("plain")
    monkeypatch.setenv("VLFIX_VERIFY", "1")
    vlfix.apply()
    for trainer in (built_before, trainer_of("plain")):
        trained(trained(trainer))
        assert capsys.readouterr().err.count("vlfix: the first step") == 1


def test_verify_does_not_advise_apply_after_it_was_called():
    report = vlfix.apply(skip=["rotary-precision"])
    assert "skip" in how_to_patch(["rotary-precision"], report) and not how_to_patch(["padding-side"], report)
    vlfix.undo()
    assert "vlfix.apply()" in how_to_patch(["rotary-precision"], vlfix.status())


def test_a_model_that_cannot_be_checked_says_so():
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    arguments = transformers.TrainingArguments(
        SCRATCH.name, use_cpu=True, report_to="none", max_steps=1, save_strategy="no"
    )
    data = [{"input_ids": [1, 2], "label": 0}]
    trainer = transformers.Trainer(transformers.BertForSequenceClassification(config), arguments, train_dataset=data)
    verification = vlfix.verify(trainer)
    with pytest.warns(vlfix.VlfixWarning, match="has not been verified: the model has no language-model head"):
        assert trained(trainer).state.global_step == 1
    assert not with_verdict(verification, "passed")


def test_a_loop_that_goes_round_the_training_step_says_so():
    trainer = trainer_of("plain")
    trainer._inner_training_loop = lambda **_: None
    vlfix.verify(trainer)
    with pytest.warns(vlfix.VlfixWarning, match="has not been verified: .*without a call to training_step"):
        trainer.train()


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_model_and_a_batch(patched, family, is_packed):
    model, processor = tiny(family)
    model.gradient_checkpointing_enable()
    batch = packed(processor, list(rows("plain"))) if is_packed else Collator(processor)(list(rows("plain")))
    verification = vlfix.verify(model.eval(), batch | {"advantages": torch.ones(4)})
    assert with_verdict(verification, "passed") >= MADE and verification["gradients"].detail == ""
    assert not model.training and all(weight.grad is None for weight in model.parameters())
    model.model.language_model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + output.mean((0, 1)))
    with pytest.raises(vlfix.VerificationError, match="differently alone"):
        vlfix.verify(model, batch)
    with pytest.raises(ValueError, match="needs a batch with `input_ids`"):
        vlfix.verify(model, {"ids": batch["input_ids"]})


def test_eager_attention_in_blocks(patched, monkeypatch):
    monkeypatch.setattr("vlfix._verify.attention._QUERIES_AT_ONCE", 5)
    assert_passes(trainer_of("plain", "gemma3"))
