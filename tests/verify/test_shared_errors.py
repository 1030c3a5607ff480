"""Errors that the rollout and the loss share, or that lie outside the step, and the trainers other than GRPO."""

import traceback

import pytest
import torch
from PIL import ImageOps
from stacks import WITH_ONLINE_DPO, has, needs

pytest.importorskip("trl")

import trl

import vlfix
from vlfix._lab.families import present
from vlfix._lab.models import build
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.written import WrittenStep, dataset
from vlfix._verify.gradients import activations_on_the_host


def verified(plan, edit=lambda _: None):
    found = []
    take_step(plan, lambda trainer: (edit(trainer), found.append(vlfix.verify(trainer, on_failure="warn"))))
    return found[0]


def failed(verification):
    return {check.name for check in verification.checks if check.verdict == "failed"}


def stopped(trainer, **options):
    vlfix.verify(trainer)
    with pytest.raises(vlfix.VerificationError) as error:
        trainer.train(**options)
    return failed(error.value), str(error.value)


@needs(transformers=">=5.5", trl=">=0.29.1,<1.21")  # 1.21 asks the processor not to pad
def test_finds_pads_that_both_sides_attend_to():
    vlfix.apply(skip=["prompt-padding", "dropped-inputs"])
    verification = verified(Plan("gemma4", ["s", "w"]))
    assert failed(verification) == {"alone"} and "not masked" in verification["alone"].detail


def test_finds_pixels_that_are_wrong_on_both_sides(patched):
    def spoil_every_batch(trainer):
        image_processor = trainer.processing_class.image_processor
        stock = image_processor.preprocess

        def preprocess(images, *args, **kwargs):
            output = stock(images, *args, **kwargs)
            for pixels in output["pixel_values"] if len(images) > 1 else ():
                pixels *= -1
            return output

        image_processor.preprocess = preprocess

    trainer = WrittenStep("llava", is_steered=False, generation_kwargs={"suppress_tokens": list(range(3, 16))}).trainer
    spoil_every_batch(trainer)
    assert stopped(trainer)[0] == {"alone"}


@needs(transformers=">=5.27")
def test_an_encoder_that_only_feeds_a_codebook_is_no_fault(patched):
    assert verified(Plan("apertus1p5", ["s", "s"]))["gradients"].verdict == "passed"


def test_a_subclass_may_change_the_images(patched):
    class Mirroring(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(
                [row | {"image": ImageOps.invert(row["image"])} for row in inputs]
            )

    trainer = WrittenStep(
        "llava",
        subclass=lambda _: Mirroring,
        is_steered=False,
        generation_kwargs={"suppress_tokens": list(range(3, 16))},
    ).trainer
    verification = vlfix.verify(trainer)
    trainer.train()
    assert (verification["alone"].verdict, verification["alone"].detail) == ("passed", "")


@needs(trl=">=0.24,<1.21")  # the others pass no token types
def test_half_precision_does_not_hide_shifted_token_types():
    vlfix.apply(skip=["token-type-shift", "dropped-inputs"])
    trainer = WrittenStep(
        "gemma3",
        model=build("gemma3").bfloat16(),
        is_steered=False,
        generation_kwargs={"suppress_tokens": list(range(3, 16))},
    ).trainer
    found, message = stopped(trainer)
    assert "rollout" in found and "beside the image's tokens" in message and "token-type-shift" in message


@needs(transformers=">=4.55,<5")
def test_finds_a_distorted_image():
    vlfix.apply(skip=["patch-positions"])
    verification = verified(Plan("idefics3", ["s", "w"]))
    assert failed(verification) == {"image"} and verification.unpatched == ["patch-positions"]


@needs(trl=">=0.25")
def test_names_the_dropped_video():
    vlfix.apply(skip=["dropped-video"])
    with pytest.warns(vlfix.VlfixWarning, match="would explain it: dropped-video"):
        found = failed(verified(Plan("qwen2_5_vl", ["v", "v"], source="messages")))
    assert ("image" if has(trl=">=1.21") else "rollout") in found  # there the rollout loses it too


@pytest.mark.skipif(not present("glm5_next"), reason="this release has no GLM-5")
def test_an_indexer_needs_no_gradient(patched):
    assert verified(Plan("glm5_next", ["s", "w"]))["gradients"].verdict == "passed"


def test_finds_a_column_that_the_model_never_sees():
    from vlfix._seams.trainers.rows import in_parts

    vlfix.apply(skip=["unseen-columns"], strict=True)
    rows = dataset().rename_column("image", "img").map(lambda row: {"prompt": in_parts(row["prompt"])})
    found, message = stopped(WrittenStep("qwen2_5_vl", rows, is_steered=False).trainer)
    assert found == {"image"} and "`img`" in message


def test_finds_a_resume_that_lost_the_weights(tmp_path):
    def trainer(steps):
        settings = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2, "max_steps": steps}
        own = WrittenStep(
            "qwen2_5_vl", is_steered=False, reward=lambda prompts, **_: list(range(len(prompts))), **settings
        ).trainer
        own.args.output_dir = str(tmp_path)
        return own

    vlfix.apply()
    trainer(1).train()
    verification = vlfix.verify(resumed := trainer(2))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert verification["resume"].verdict == "passed" and verification.unpatched == []
    vlfix.apply(skip=["resume-weights"])
    (forgetful := trainer(2))._load_from_checkpoint = lambda *_: None  # some releases load it by themselves
    found, message = stopped(forgetful, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert found == {"resume"} and "not loaded" in message


def test_names_a_known_fault_that_the_step_does_not_show():
    fault = "checkpointing-settings" if has(trl=">=1.21") else "resume-order"
    vlfix.apply(skip=[fault, "video-positions", "tower-features"])
    with pytest.warns(vlfix.VlfixWarning, match=rf"not patched: {fault}\."):
        verification = verified(Plan("llava", ["s", "w"]))
    assert verification.unpatched == [fault] and not failed(verification)


def _double_while_decoding(trainer):
    def double(_, __, output):  # online DPO decodes without a cache, so a step's length tells nothing
        return output * (2 if any(frame.f_code.co_name == "_sample" for frame, _ in traceback.walk_stack(None)) else 1)

    trainer.model.model.language_model.layers[0].mlp.register_forward_hook(double)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize(
    "trainer",
    [
        pytest.param("RLOO", marks=needs(trl=">=0.24")),
        pytest.param("OnlineDPO", marks=needs(trl=WITH_ONLINE_DPO)),
        pytest.param("Distillation", marks=needs(trl=">=1.10")),
    ],
)
def test_the_other_trainers(patched, trainer, family):
    plan = Plan(family, ["s", "w"], trainer)
    verification = verified(plan)
    assert {verification[name].verdict for name in ("rollout", "alone", "image", "gradients")} == {"passed"}
    assert verification["alone"].detail == "" and failed(verified(plan, _double_while_decoding)) == {"rollout"}


def test_checks_the_shared_path():
    def mix_the_shared_rows(trainer):
        layer = trainer.model.model.language_model.layers[0].mlp
        layer.register_forward_hook(lambda _, __, output: output * (2 if len(output) == 1 else 1))

    vlfix.apply(speedups=True)
    plan = Plan("qwen2_5_vl", ["s", "w"], settings={"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1})
    verification = verified(plan)
    assert not failed(verification) and "shared-prompt" in verification["shared"].detail
    assert "shared" in failed(verified(plan, mix_the_shared_rows))


def test_weights_are_not_copied_to_the_host():
    layer, inputs = tiny("llava")[0].lm_head, torch.ones(3, 64, requires_grad=True)
    with activations_on_the_host(layer):
        node = layer(inputs).grad_fn
    assert node._saved_mat2.data_ptr() == layer.weight.data_ptr() and node._saved_self.data_ptr() != inputs.data_ptr()


def test_activations_come_back_with_their_strides():
    mask = torch.arange(32.0).view(2, 1, 1, 16)[..., 1:6].expand(2, 3, 5, 5)
    with activations_on_the_host(torch.nn.Linear(7, 7)):
        product = torch.ones(2, 3, 5, 5, requires_grad=True) * mask
    saved = product.grad_fn._saved_other
    assert saved.equal(mask) and saved.stride() == mask.stride() and saved.data_ptr() != mask.data_ptr()
