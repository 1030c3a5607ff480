"""Lets accelerate start the real FSDP and DeepSpeed on gloo ranks. Call it on a rank, since nothing is put back."""

import functools
import os
from collections.abc import Callable
from typing import Any

import accelerate
import torch
import transformers.training_args

SHARDINGS = ("ddp", "zero2", "zero3", "fsdp1", "fsdp2")


def _on_gloo(kind: object) -> None:
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", kind)
    accelerate.state.AcceleratorState._reset_state(True)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def _in_order(collective: Callable[..., Any]) -> Callable[..., Any]:
    """ZeRO-3 starts many gathers and waits for the last. A CUDA stream finishes them in order; gloo does not."""

    @functools.wraps(collective)
    def finished(*args: Any, **kwargs: Any) -> Any:
        if (work := collective(*args, **kwargs)) is not None:
            work.wait()
        return work

    return finished


def deepspeed_config(stage: int, bf16: bool = False) -> dict[str, Any]:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional C++ build that runs for minutes
    for name in ("all_gather", "all_gather_into_tensor"):
        setattr(torch.distributed, name, _in_order(getattr(torch.distributed, name)))
    _on_gloo(accelerate.DistributedType.MULTI_CPU)
    # By default a weight as small as a tiny model's would never be sharded.
    zero = {"stage": stage, **({"stage3_param_persistence_threshold": 0} if stage == 3 else {})}
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    precision = {"bf16": {"enabled": bf16}, "fp16": {"enabled": False}}
    return {"zero_optimization": zero, "zero_allow_untested_optimizer": True} | precision | dict.fromkeys(sizes, "auto")


def _as_on_cuda(layer_norm: Callable[..., Any]) -> Callable[..., Any]:
    """CUDA's autocast gives an fp32 input fp32 weights. The CPU's leaves them in bf16, which its kernel refuses."""

    def in_fp32(states: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
        if states.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
            weight, bias = (None if each is None else each.float() for each in (weight, bias))
        return layer_norm(states, shape, weight, bias, eps)

    return in_fp32


def _copying(move: Callable[..., None]) -> Callable[..., None]:
    return lambda handle, *args, **kwargs: move(handle, *args, **kwargs | {"copy": handle.flat_param.is_cpu})


def fsdp_arguments(version: int, saves_shards: bool = False) -> dict[str, Any]:
    from torch.distributed.fsdp import _flat_param, _optim_utils

    _on_gloo(accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    barrier, unflatten = torch.distributed.barrier, _optim_utils._unflatten_orig_param_states
    vars(torch.nn.functional)["layer_norm"] = _as_on_cuda(torch.nn.functional.layer_norm)
    vars(torch.cuda)["set_device"] = lambda *_: None
    vars(torch._C)["_get_accelerator"] = lambda *_: torch.device("cpu")  # FSDP2's default mesh
    vars(torch.distributed)["barrier"] = lambda *args, device_ids=None, **options: barrier(*args, **options)
    # FSDP1 saves Adam's moments as views of one buffer, and relies on the move from a GPU to copy them.
    vars(_optim_utils)["_unflatten_orig_param_states"] = lambda *args: unflatten(*args[:-1], False)  # type: ignore[call-arg]
    # It gathers a state dict in the same way, and frees the buffer that it has moved from.
    _flat_param.FlatParamHandle.flat_param_to = _copying(_flat_param.FlatParamHandle.flat_param_to)  # type: ignore[method-assign]
    os.environ.update(FSDP_SYNC_MODULE_STATES="false", FSDP_VERSION=str(version))  # as `accelerate launch` sets it
    of_this_version: dict[str, object] = {"use_orig_params": True, "sync_module_states": False}
    of_this_version = of_this_version if version == 1 else {"reshard_after_forward": True}
    if saves_shards:
        of_this_version["state_dict_type"] = os.environ["FSDP_STATE_DICT_TYPE"] = "SHARDED_STATE_DICT"
    return {
        "fsdp": "full_shard auto_wrap",
        "fsdp_config": of_this_version | {"version": version, "fsdp_version": version},
    }


@functools.cache
def allow_loading_onto_a_rank() -> None:
    """transformers 4 loads the optimizer onto the rank's device, and torch takes `cuda:0` for that, but not `cpu:0`."""
    torch.serialization.register_package(0, lambda _: None, lambda stored, place: stored if place == "cpu:0" else None)


def arguments(sharding: str, bf16: bool = False, saves_shards: bool = False) -> dict[str, Any]:
    """Returns the trainer's arguments that start one of `SHARDINGS`."""
    allow_loading_onto_a_rank()
    precision = {"bf16": bf16, "use_cpu": sharding == "ddp"}
    if sharding.startswith("zero"):
        return precision | {"deepspeed": deepspeed_config(int(sharding[-1]), bf16)}
    return precision | (fsdp_arguments(int(sharding[-1]), saves_shards) if sharding.startswith("fsdp") else {})
