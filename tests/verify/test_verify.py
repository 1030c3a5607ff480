import random
from unittest import mock

import numpy
import pytest
import torch
from stacks import affected, needs

pytest.importorskip("trl")

import trl

import vlfix
from vlfix._lab.families import TRAINED, present
from vlfix._lab.models import build, count_hooks
from vlfix._lab.steps.recorded import run_around
from vlfix._lab.steps.written import WrittenStep, dataset
from vlfix._seams.trainers.rows import in_parts

REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


def sampling(family="llava", *arguments, **own):
    return unsteered(family, *arguments, **own).trainer


def unsteered(*arguments, **own):
    own.setdefault("generation_kwargs", {"suppress_tokens": list(range(3, 16))})
    return WrittenStep(*arguments, is_steered=False, **own)


def failure(trainer):
    vlfix.verify(trainer)
    before = [weight.clone() for weight in trainer.model.parameters()]
    with pytest.raises(vlfix.VerificationError) as error:
        trainer.train()
    assert all(map(torch.equal, before, trainer.model.parameters())) and "Versions: transformers" in str(error.value)
    return {check.name for check in error.value.checks if check.verdict == "failed"}, str(error.value)


@pytest.mark.parametrize("family", present(*TRAINED))
def test_a_healthy_run_passes_every_check(patched, family, capsys):
    trainer = sampling(family, beta=0.1, temperature=0.7, top_p=0.9, **REENTRANT)
    verification = vlfix.verify(trainer)
    trainer.train()
    names = ["rollout", "alone", "image", "gradients", "reference", "rotary"]
    verdicts = {check.name: check.verdict for check in verification.checks}
    assert verdicts.pop("attention", "passed") == "passed"
    assert verdicts == dict.fromkeys(names, "passed") | dict.fromkeys(("labels", "loss"), "not checked")
    assert str(verification) in capsys.readouterr().err


@needs(trl=">=0.20,<0.22")
def test_finds_the_rollout_that_lost_its_context():
    failed, message = failure(sampling(gradient_checkpointing=True))
    assert "rollout" in failed and "rollout-checkpointing" in message


def test_finds_rounded_frequencies_even_after_a_cast_back():
    failed, message = failure(sampling(model=build("llava").bfloat16().float()))
    assert failed == {"rotary"} and "rotary-precision" in message


def test_finds_the_adapter_with_no_gradient():
    vlfix.apply(skip=["reentrant-gradients"])
    failed, message = failure(sampling(present("qwen3_vl", "qwen2_5_vl")[0], adapters="all", **REENTRANT))
    assert "gradients" in failed and "visual.blocks" in message and "reentrant-gradients" in message


@needs(trl="<1.21")
@pytest.mark.parametrize(
    "fault", list(filter(affected, ["token-type-padding", "token-type-shift"])) or ["missing-token-types"]
)
def test_finds_misplaced_token_types(fault):
    vlfix.apply(skip=[fault, "dropped-inputs"])  # which would bring the types by its own route
    trainer = sampling("gemma3")
    trainer.processing_class.tokenizer.padding_side = "right"
    failed, message = failure(trainer)
    assert "rollout" in failed and fault in message


@needs(trl=">=1.20,<1.21")
def test_finds_pixels_dealt_to_the_wrong_rows():
    vlfix.apply(skip=["pixel-routing", "merger-mismatch"])
    failed, message = failure(sampling("idefics3", dataset((2, 0, 2, 0))))
    assert "rollout" in failed and "pixel-routing" in message


def in_the_loss(trainer, edit):
    """From 1.21, one method of the trainer encodes a call's images. TRL's own has neither of the faults above."""

    def scoring(stock, *arguments, **options):
        encode = trainer._get_image_inputs
        with mock.patch.object(trainer, "_get_image_inputs", lambda *given: edit(encode(*given))):
            return stock(*arguments, **options)

    run_around(trainer, "_get_per_token_logps_and_entropies", scoring)
    return trainer


@needs(trl=">=1.21")
def test_finds_token_types_that_a_subclass_misplaces(patched):
    def shifted(inputs):
        return inputs | {"token_type_ids": inputs["token_type_ids"].roll(1, 1)}

    failed, message = failure(in_the_loss(sampling("gemma3"), shifted))
    assert "rollout" in failed and "beside the image's tokens" in message


@needs(trl=">=1.21")
def test_finds_images_that_a_subclass_deals_to_the_wrong_rows(patched):
    def reversed_rows(inputs):
        return inputs | {"pixel_values": inputs["pixel_values"].flip(0)}

    assert "rollout" in failure(in_the_loss(sampling("llava"), reversed_rows))[0]


@needs(trl=">=0.20,<0.24")
def test_finds_an_ignored_column():
    failed, message = failure(sampling("qwen2_5_vl", dataset(column="images")))
    assert failed == {"image"} and "ignored-images" in message


PLANTED = {
    "rollout": ("language_model.layers.0.mlp", lambda output: output * (2 if output.shape[1] == 1 else 1)),
    "alone": ("multi_modal_projector", lambda output: output + output.mean(0)),
    "image": ("multi_modal_projector", lambda output: output * 0),
    "gradients": ("multi_modal_projector", lambda output: output.detach()),
}


@pytest.mark.parametrize("check", PLANTED)
def test_finds_a_fault_that_no_patch_knows(patched, check):
    trainer, (name, edit) = sampling(), PLANTED[check]
    trainer.model.model.get_submodule(name).register_forward_hook(lambda _, __, output: edit(output))
    failed, message = failure(trainer)
    assert failed == {check} and "No known fault" in message


def test_finds_a_forward_that_differs_only_when_it_takes_gradients(patched):
    trainer = sampling()
    layer = trainer.model.model.language_model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, output: output * (1 + torch.is_grad_enabled()))
    assert failure(trainer)[0] == {"rollout"}


def test_finds_a_replay_that_differs_from_the_forward(patched):
    trainer = sampling(**REENTRANT)
    layer = trainer.model.model.language_model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, output: output * (1 + (torch._C._current_graph_task_id() >= 0)))
    assert failure(trainer)[0] == {"gradients"}


def test_an_unused_last_layer_is_no_fault(patched):
    model = build("llava")
    model.config.vision_feature_layer = -2
    trainer = sampling(model=model)
    verification = vlfix.verify(trainer)
    trainer.train()
    assert verification["gradients"].verdict == "passed"


def test_another_reference_only_warns(patched):
    trainer = sampling(beta=0.1)
    trainer.ref_model.lm_head.weight.data *= 2
    verification = vlfix.verify(trainer)
    with pytest.warns(vlfix.VlfixWarning, match="reference model disagrees"):
        assert trainer.train().global_step == 1
    assert verification["reference"].verdict == "warning"


def test_apply_arms_every_trainer_and_can_warn():
    vlfix.apply(skip=["rotary-precision"], verify="warn")
    with pytest.warns(vlfix.VlfixWarning, match="rounded"):
        assert sampling(model=build("llava").bfloat16().float()).train().global_step == 1
    vlfix.apply(verify=True)
    with pytest.raises(vlfix.VerificationError):
        sampling(model=build("llava").bfloat16().float()).train()


def test_what_cannot_run_is_not_passed(patched):
    text = dataset().remove_columns("image").map(lambda row: {"prompt": in_parts(row["prompt"])})
    trainer = sampling("qwen2_5_vl", text)

    def exhausted(_, inputs):
        if torch.is_grad_enabled() and len(inputs[0]) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.model.model.language_model.norm.register_forward_pre_hook(exhausted)
    verification = vlfix.verify(trainer)
    trainer.train()
    details = {check.name: check.detail for check in verification.checks if check.verdict == "not checked"}
    assert details == {
        "image": "the batch has no image",
        "gradients": "too little memory",
        "reference": "there is no reference model",
        **dict.fromkeys(("labels", "loss"), "the batch has no labels"),
    }


@needs(trl=">=0.24,<0.25")
def test_rollouts_from_another_engine_are_not_checked(patched):
    trainer = sampling("qwen2_5_vl", dataset().remove_columns("image"))
    trainer._generate_single_turn = lambda prompts, _: ([[20, 21]] * 8, [[30 + i, 2] for i in range(8)], None, {})
    del trainer._generate_and_score_completions
    verification = vlfix.verify(trainer)
    trainer.train()
    assert (verification["rollout"].verdict, "vLLM" in verification["rollout"].detail) == ("not checked", True)


@pytest.mark.parametrize("adapters", [None, "all"])
def test_training_is_bit_identical_and_no_hook_remains(patched, adapters):
    def trace(verifies):
        model = build("qwen2_5_vl")
        for layer in model.model.language_model.layers:
            layer.self_attn.attention_dropout = 0.1
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
        step = unsteered(
            "qwen2_5_vl", model=model, adapters=adapters, learning_rate=1e-3, shuffle_dataset=True, **sizes, **REENTRANT
        )
        trainer = step.trainer
        if verifies:
            vlfix.verify(trainer)
        trainer.train()
        states = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        names = [sorted(vars(owner)) for owner in (trainer, *model.modules())]
        weight_hooks = sum(len(p._post_accumulate_grad_hooks or ()) for p in model.parameters())
        steps = [gradient.tolist() for gradient in step.gradients]
        return step.batch["completion_ids"].tolist(), steps, states, names, count_hooks(model), weight_hooks

    assert trace(True) == trace(False)


@pytest.mark.parametrize("given", [None, "trainer", trl.GRPOTrainer, torch.nn.Identity()])
def test_only_a_trainer_is_accepted(given):
    with pytest.raises(TypeError, match=r"instance of trl\.GRPOTrainer"):
        vlfix.verify(given)
