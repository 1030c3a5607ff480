"""Real FSDP, started by accelerate on gloo ranks. It stands in for the checks that those ranks have GPUs."""

import os

import accelerate
import torch
import transformers.training_args
from torch.distributed.fsdp import _optim_utils


def arguments(version):
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    accelerate.state.AcceleratorState._reset_state(True)
    torch.cuda.set_device = lambda *_: None
    torch._C._get_accelerator = lambda *_: torch.device("cpu")  # FSDP2's default mesh
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, device_ids=None, **options: barrier(*args, **options)
    # FSDP1 saves Adam's moments as views of one buffer, and relies on the move from a GPU to copy them.
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)
    os.environ.update(FSDP_SYNC_MODULE_STATES="false", FSDP_VERSION=str(version))  # as `accelerate launch` sets it
    own = {"use_orig_params": True, "sync_module_states": False} if version == 1 else {"reshard_after_forward": True}
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": own | {"version": version, "fsdp_version": version}}
