"""Real DeepSpeed on gloo ranks, for micro-batches of one row."""

import deepspeed
import torch

from vlfix._lab.stand_ins import sharding

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional C++ build that runs for minutes


def config(stage, bf16=False):
    return sharding.deepspeed_config(stage, bf16) | {"train_micro_batch_size_per_gpu": 1}


def whole_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return torch.cat([weight.detach().flatten().float() for weight in model.parameters()]).tolist()
