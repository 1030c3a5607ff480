"""The whole runs. Each gets a process, and returns its distance from a reference."""

import functools
import json
import os
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import vlfix
from vlfix._lab.case import Case, Unavailable, relative_gap
from vlfix._lab.doctor import measure, test_bench
from vlfix._seams.upstream import Tensor

_AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
RECIPES = ("DDP", "ZeRO-2", "ZeRO-3", "FSDP1", "FSDP2")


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
    return settings


def verified(attention: str, sharding: str = "", half: str = "bfloat16") -> float:
    """Two sampled steps, of which `verify` checks the first. Returns the gap between the rollout and the loss."""
    import torch

    from vlfix._lab.models import build
    from vlfix._lab.training import RecordingTrainer, arguments, saved_model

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
    trainer = RecordingTrainer("qwen2_5_vl", model=model, scripted=False, **settings)
    verification = vlfix.verify(trainer)
    trainer.run()
    if unchecked := [
        name for name in ("rollout", "alone", "image", "rotary") if verification[name].verdict != "passed"
    ]:
        raise RuntimeError(f"verify could not check {', '.join(unchecked)}")
    return verification["rollout"].figure or 0


def _one_step(*families: str) -> float:
    from vlfix._lab.steps.judge import judge
    from vlfix._lab.steps.plan import Plan

    plans = [
        Plan(name, ["sw", "t", "-"], is_lora=lora, is_reentrant=lora) for name in families for lora in (False, True)
    ]
    return max(judge(plan).worst for plan in plans)


def _two_ranks(name: str, is_lora_in_bf16: bool) -> float:
    from matrix.mixed_ranks import step_error, whole_weights

    settings = functools.partial(recipe, name, is_lora_in_bf16)
    options = {"is_lora": is_lora_in_bf16, "has_reference": True, "in_bf16": is_lora_in_bf16, "on_gpu": True}
    return step_error("images", id, whole_weights, settings, **options)


def _two_ranks_sharing(name: str) -> float:
    vlfix.apply(speedups=True, strict=True)
    return _two_ranks(name, False)


def _resumed(sharding: str) -> float:
    import torch

    from matrix.mixed_ranks import whole_weights
    from vlfix._lab.resuming import resume_error, trainer_in

    def weights(trainer: Any) -> Tensor:
        return torch.cat([weight.flatten().cpu() for weight in whole_weights(trainer).values()])

    def trainer(folder: str) -> Any:
        return trainer_in(folder, "qwen2_5_vl", max_steps=4, save_steps=2, **recipe(sharding, False))

    return resume_error(trainer, 2, weights)


def _with_liger() -> float:
    """Against the ordinary loss, which comes first because Liger replaces classes for good."""
    from vlfix._lab.training import RecordingTrainer, dataset, has_trl

    if not has_trl(">=0.24"):
        raise Unavailable("this TRL gives Liger's loss no lists of images")
    switch = "use_liger_kernel" if has_trl(">=0.25") else "use_liger_loss"
    sizes: dict[str, Any] = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "loss_type": "dapo"}
    both: list[dict[str, Any]] = [sizes | {switch: is_on} for is_on in (False, True)]
    runs = [RecordingTrainer("qwen2_5_vl", dataset((1, 0, 2, 0)), **settings).run() for settings in both]
    return relative_gap(runs[1].recorder.steps[0], runs[0].recorder.steps[0])


def _with_vllm() -> float:
    from vlfix._lab.steps.plan import Plan
    from vlfix._lab.vllm_runs import vllm_trainer, worst_gap

    sys.stdout = sys.__stdout__  # vLLM needs a real file there
    settings = {"max_steps": 2, "learning_rate": 1e-2, "vllm_gpu_memory_utilization": 0.1}
    return worst_gap(vllm_trainer(Plan("qwen2_5_vl", ["sw", "-"], settings=settings)))


@dataclass(frozen=True)
class Run:
    measure: Callable[[], float]
    tolerance: float = 1e-3
    packages: tuple[str, ...] = ()
    needs_a_gpu: bool = True
    is_a_rank: bool = False


def _sharded(name: str, measure: Callable[[], float], tolerance: float, is_a_rank: bool = False) -> Run:
    return Run(measure, tolerance, ("deepspeed",) * name.startswith("ZeRO"), is_a_rank=is_a_rank)


def runs() -> dict[str, Run]:
    """The longest come first."""
    bind = functools.partial
    found = {"vLLM's log-probs against the loss's": Run(_with_vllm, 0.03, ("vllm",), needs_a_gpu=False)}
    for name in RECIPES:
        found[f"Two NCCL ranks, {name}, fp32"] = _sharded(name, bind(_two_ranks, name, False), 1e-3)
        found[f"Two NCCL ranks, {name}, LoRA in bf16"] = _sharded(
            name, bind(_two_ranks, name, True), 2.0
        )  # in units of rounding
    for name in ("ZeRO-3", "FSDP2"):
        found[f"Two NCCL ranks, {name}, with speed-ups"] = _sharded(name, bind(_two_ranks_sharing, name), 1e-3)
    found["Liger's loss against the ordinary one"] = Run(_with_liger, packages=("liger_kernel",))
    found["One step of four families"] = Run(
        bind(_one_step, "qwen2_5_vl", "idefics3", "gemma3", "llava"), needs_a_gpu=False
    )
    found["verify in bf16"] = Run(bind(verified, "sdpa"), 0.2, needs_a_gpu=False)
    found["verify in fp16"] = Run(bind(verified, "sdpa", half="float16"), 0.03)
    found["verify with flash-attn"] = Run(bind(verified, "flash_attention_2"), 0.2, ("flash_attn",))
    found["verify under zero.Init"] = _sharded("ZeRO-3", bind(verified, "sdpa", "ZeRO-3"), 0.2, is_a_rank=True)
    for name in ("DDP", "ZeRO-3", "FSDP2"):
        found[f"A resume, {name}"] = _sharded(name, bind(_resumed, name), 1e-3, is_a_rank=True)
    return found


def _as_the_only_rank() -> None:
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(spare.getsockname()[1]), NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")


def main(name: str) -> None:
    run = runs()[name]

    def with_its_traceback() -> float:
        try:
            vlfix.apply(strict=True)
            return run.measure()
        except Exception:
            traceback.print_exc()
            raise

    if run.is_a_rank:
        _as_the_only_rank()
    with test_bench():
        outcome = measure(Case(name, with_its_traceback, run.tolerance))
    print("\n" + json.dumps(asdict(outcome)))


if __name__ == "__main__":
    main(sys.argv[1])
