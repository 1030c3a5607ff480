"""Real DeepSpeed on gloo ranks. It stands in for the bf16 check, accelerate's backend choice, and NCCL's ordering."""

import functools

import accelerate
import deepspeed
import torch
import transformers.training_args

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional C++ build that runs for minutes


def _in_order(collective):
    """ZeRO-3 starts many gathers and waits for the last. A CUDA stream finishes them in order; gloo does not."""

    @functools.wraps(collective)
    def finished(*args, **kwargs):
        if (work := collective(*args, **kwargs)) is not None:
            work.wait()
        return work

    return finished


def config(stage, bf16=False):
    for name in ("all_gather", "all_gather_into_tensor"):
        setattr(torch.distributed, name, _in_order(getattr(torch.distributed, name)))
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.state.AcceleratorState._reset_state(True)
    zero = {"stage": stage, **({"stage3_param_persistence_threshold": 0} if stage == 3 else {})}
    sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": bf16},
        "fp16": {"enabled": False},
        "zero_allow_untested_optimizer": True,
        **sizes,
    }


def whole_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return torch.cat([weight.detach().flatten().float() for weight in model.parameters()]).tolist()


def named_weights(trainer):
    model = trainer.model
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: weight.detach().clone() for name, weight in model.named_parameters()}
