"""Whole runs. Each returns its distance from a reference."""

import functools
import os
import sys
from typing import Any

import vlfix
from vlfix._lab.case import Unavailable, refusal, relative_gap
from vlfix._seams.upstream import Tensor

_AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")


def _is_on_a_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _past_the_gates(name: str) -> dict[str, Any]:
    """On a CPU, DeepSpeed and FSDP start only with the stand-ins for their device gates."""
    from vlfix._lab.stand_ins import sharding

    if name.startswith("ZeRO"):
        sharding.deepspeed_config(int(name[-1]))
    return sharding.fsdp_arguments(int(name[-1])) | {"use_cpu": False} if "FSDP" in name else {}


def recipe(name: str, in_bf16: bool) -> dict[str, Any]:
    """The trainer's arguments, with checkpointing at its defaults."""
    settings: dict[str, Any] = {"bf16": in_bf16, "gradient_checkpointing": True, "gradient_checkpointing_kwargs": None}
    if name.startswith("ZeRO"):
        zero = {"stage": int(name[-1]), "stage3_param_persistence_threshold": 0}
        config = {"zero_optimization": zero, "bf16": {"enabled": in_bf16}, "zero_allow_untested_optimizer": True}
        settings |= {"deepspeed": config | _AUTO, "use_cpu": False}
    elif name.startswith("FSDP"):
        os.environ["FSDP_VERSION"] = name[-1]  # as `accelerate launch` sets it
        own = {"use_orig_params": True} if name == "FSDP1" else {"reshard_after_forward": True}
        versions = dict.fromkeys(("version", "fsdp_version"), int(name[-1]))
        settings |= {"fsdp": "full_shard auto_wrap", "fsdp_config": own | versions}
    return settings if _is_on_a_gpu() else settings | _past_the_gates(name)


def verified(attention: str, sharding: str = "", half: str = "bfloat16") -> float:
    """Two sampled steps, of which `verify` checks the first. Returns the gap between the rollout and the loss."""
    import torch

    from vlfix._lab.models import build
    from vlfix._lab.steps.written import WrittenStep, arguments, saved_model

    settings: dict[str, Any] = recipe(sharding, half == "bfloat16") | {
        "fp16": half == "float16",
        "max_steps": 2,
        "learning_rate": 1e-3,
    }
    settings |= {"per_device_train_batch_size": 4}
    load, folder = build("qwen2_5_vl").from_pretrained, saved_model("qwen2_5_vl")
    made_first = arguments(**settings)  # while these live, ZeRO-3's models are built under `zero.Init`
    dtype = torch.bfloat16 if half == "bfloat16" else torch.float32
    model = load(folder, torch_dtype=dtype, attn_implementation=attention)
    if made_first.deepspeed and not all(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise RuntimeError("the model was not built under zero.Init")
    step = WrittenStep("qwen2_5_vl", model=model, is_steered=False, **settings)
    verification = vlfix.verify(step.trainer)
    step.run()
    if unchecked := [
        name for name in ("rollout", "alone", "image", "rotary") if verification[name].verdict != "passed"
    ]:
        raise RuntimeError(f"verify could not check {', '.join(unchecked)}")
    return verification["rollout"].figure or 0


def one_step(family: str) -> float:
    from vlfix._lab.steps.judge import judge
    from vlfix._lab.steps.plan import Plan

    return max(judge(Plan(family, ["sw", "t", "-"], is_lora=lora, is_reentrant=lora)).worst for lora in (False, True))


def verified_step(family: str, precision: Any, with_torchs_flash: bool = False) -> float:
    """Returns the error of a LoRA step in units of the reference's rounding. `verify` must pass too."""
    from vlfix._lab.steps.alone import checked_reference
    from vlfix._lab.steps.conditions import with_flash
    from vlfix._lab.steps.plan import Plan
    from vlfix._lab.steps.recorded import take_step
    from vlfix._lab.steps.rounding import times_the_rounding

    plan = Plan(family, ["sw", "t"], is_lora=True, precision=precision)
    plan = with_flash(plan, uses_torchs_kernel=True) if with_torchs_flash else plan
    return times_the_rounding(plan, take_step(plan, vlfix.verify), checked_reference(plan))


def flash_is_refused(family: str) -> float:
    return refusal(lambda: verified_step(family, "bf16", with_torchs_flash=True), "Flash", "sdpa")


def sharded_step(family: str, name: str) -> float:
    """One rank, which must be this process."""
    from vlfix._lab.steps.mixed_ranks import step_error, whole_weights

    settings = functools.partial(recipe, name, False)
    return step_error(family, vlfix.verify, whole_weights, settings, is_the_only_rank=True)


def two_ranks(name: str, is_lora_in_bf16: bool = False) -> float:
    from vlfix._lab.steps.mixed_ranks import step_error, whole_weights

    settings = functools.partial(recipe, name, is_lora_in_bf16)
    options: dict[str, Any] = {
        "is_lora": is_lora_in_bf16,
        "has_reference": True,
        "in_bf16": is_lora_in_bf16,
        "on_gpu": _is_on_a_gpu(),
    }
    return step_error("qwen2_5_vl", id, whole_weights, settings, **options)


def two_ranks_sharing(name: str) -> float:
    vlfix.apply(speedups=True, strict=True)
    return two_ranks(name)


def resumed(sharding: str) -> float:
    import torch

    from vlfix._lab.resuming import resume_error, trainer_in
    from vlfix._lab.steps.mixed_ranks import whole_weights

    def weights(trainer: Any) -> Tensor:
        return torch.cat([weight.flatten().cpu() for weight in whole_weights(trainer).values()])

    def trainer(folder: str) -> Any:
        return trainer_in(folder, "qwen2_5_vl", max_steps=4, save_steps=2, **recipe(sharding, False))

    return resume_error(trainer, 2, weights)


def with_liger() -> float:
    """Against the ordinary loss, which comes first because Liger replaces classes for good."""
    from vlfix._lab.installed_trl import has_trl
    from vlfix._lab.steps.written import WrittenStep, dataset

    if not has_trl(">=0.24"):
        raise Unavailable("this TRL gives Liger's loss no lists of images")
    switch = "use_liger_kernel" if has_trl(">=0.25") else "use_liger_loss"
    sizes: dict[str, Any] = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "loss_type": "dapo"}
    both: list[dict[str, Any]] = [sizes | {switch: is_on} for is_on in (False, True)]
    runs = [WrittenStep("qwen2_5_vl", dataset((1, 0, 2, 0)), **settings).run() for settings in both]
    return relative_gap(runs[1].gradients[0], runs[0].gradients[0])


def with_vllm() -> float:
    from vlfix._lab.steps.plan import Plan
    from vlfix._lab.vllm_runs import vllm_trainer, worst_gap

    sys.stdout = sys.__stdout__  # vLLM needs a real file there
    settings = {"max_steps": 2, "learning_rate": 1e-2, "vllm_gpu_memory_utilization": 0.1}
    return worst_gap(vllm_trainer(Plan("qwen2_5_vl", ["sw", "-"], settings=settings)))
