"""Each way in which a wrapper can be stepped past. The fix under test is one whose absence changes the logits."""

import copy
import functools
import inspect
import subprocess
import sys
import textwrap

import accelerate
import peft
import pytest
import torch
import transformers
from stacks import slow_before_5

import vlfix
from vlfix._lab import outside
from vlfix._lab.case import gap
from vlfix._lab.models import build, enable_checkpointing, logits, rollout
from vlfix._lab.samples import ImageGrid, packed, padded, samples, two_prompts
from vlfix.patches.positions.packed_samples_probe import alone

ROWS = samples("qwen2_vl", [6], [5])


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)


def is_fixed(model, tolerance=1e-3):
    return gap(logits(model, packed(ROWS)), alone(build("qwen2_vl"), ROWS)) < tolerance


def refuses_traded_images(model):
    """This fix sits on the outside model's top-level forward."""
    batch = padded(samples("idefics3", [ImageGrid(), 1, ImageGrid(), 2], [3, ImageGrid(), 2]))
    batch["pixel_values"] = batch["pixel_values"].flip(0)
    with pytest.raises(ValueError, match="image tiles"):
        logits(model, batch)
    return True


def test_after_prepare_in_bf16(patched, accelerator):
    assert is_fixed(accelerator.prepare(build("qwen2_vl")), tolerance=0.3)
    assert refuses_traded_images(accelerator.prepare(build(outside.FAMILY)))


def test_after_unwrapping_the_autocast_wrapper(patched, accelerator):
    model = accelerator.prepare(build(outside.FAMILY))
    assert refuses_traded_images(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_apply_after_prepare(accelerator):
    model = accelerator.prepare(build(outside.FAMILY))
    vlfix.apply(strict=True)
    assert refuses_traded_images(model)
    assert refuses_traded_images(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


@slow_before_5
def test_under_compile(patched):
    torch._dynamo.reset()
    assert is_fixed(torch.compile(build("qwen2_vl"), backend="eager"))


def test_after_deepcopy(patched):
    assert is_fixed(copy.deepcopy(build("qwen2_vl")))


def test_under_peft(patched):
    def adapted(family, target):
        return peft.get_peft_model(build(family), peft.LoraConfig(target_modules=[target]))

    assert is_fixed(adapted("qwen2_vl", "q_proj"))
    model, batch = adapted(outside.FAMILY, "attention"), padded(two_prompts(outside.FAMILY))
    right = rollout(model, batch)[1]
    enable_checkpointing(model)
    assert gap(rollout(model, batch)[1], right) == 0


def test_a_model_built_before_apply_is_fixed_until_undo():
    model, batch = build(outside.FAMILY), padded(two_prompts(outside.FAMILY))
    right = rollout(model, batch)[1]
    enable_checkpointing(model)
    stock = transformers.GenerationMixin.generate
    vlfix.apply()
    assert gap(rollout(model, batch)[1], right) == 0
    vlfix.undo()
    assert transformers.GenerationMixin.generate is stock
    with pytest.raises(RuntimeError, match="shape mismatch"):
        rollout(model, batch)


def test_beneath_another_wrapper(patched):
    cls, seen = type(build(outside.FAMILY)), []
    ours = cls.forward

    @functools.wraps(ours)
    def theirs(*args, **kwargs):
        seen.append(1)
        return ours(*args, **kwargs)

    cls.forward = theirs
    try:
        assert refuses_traded_images(build(outside.FAMILY)) and seen
        assert vlfix.status()["merger-mismatch"].state == "applied"
    finally:
        cls.forward = ours


def test_signatures_are_kept():
    model = build("qwen2_vl")
    before = [inspect.signature(method) for method in (model.forward, model.generate, model.model.forward)]
    vlfix.apply()
    assert [inspect.signature(method) for method in (model.forward, model.generate, model.model.forward)] == before


@slow_before_5
def test_applied_first_it_imports_no_torch_and_reaches_remote_code(tmp_path):
    source = inspect.getsource(outside)
    (tmp_path / "modeling_sketch.py").write_text(source)
    script = f"""
        import sys, vlfix
        assert vlfix.apply(strict=True)["rollout-checkpointing"].state == "pending" and "torch" not in sys.modules
        from transformers.dynamic_module_utils import get_class_from_dynamic_module
        from vlfix._lab.models import enable_checkpointing, randomise_weights, rollout
        from vlfix._lab.samples import padded, two_prompts
        cls = get_class_from_dynamic_module("modeling_sketch.SketchModel", {str(tmp_path)!r})
        model, batch = randomise_weights(cls(cls.config_class())).train(), padded(two_prompts("outside"))
        right = rollout(model, batch)[1]
        enable_checkpointing(model)
        assert rollout(model, batch)[1].equal(right) and cls.__module__.startswith("transformers_modules")
        batch["pixel_values"] = batch["pixel_values"][:1]
        try:
            model(**batch)
        except ValueError as error:
            print(error)
    """
    command = ["env", f"HF_MODULES_CACHE={tmp_path}/cache", sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "the images give 4 features, but the rows hold [4, 4] placeholders" in done.stdout, done.stderr
