"""Stand-ins, in plain torch, for three kernels of vLLM's CPU worker: slot mapping, the KV store and paged attention."""

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.v1.worker.cpu_worker import CPUWorker

try:
    from vllm import _cpu_ops as ops
except ImportError:  # 0.26 keeps them with the others
    from vllm import _custom_ops as ops


def slots(starts, positions, table, out, size):
    rows = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff().long())
    at = positions[: len(rows)]
    out[: len(rows)] = table[rows, at // size].long() * size + at % size


def store(key, value, keys, values, slot, *_, **__):
    size = keys.shape[2]
    keys[slot // size, :, slot % size] = key[: len(slot)]
    values[slot // size, :, slot % size] = value[: len(slot)]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, sliding_window, block_table, **_
):
    size, edges = key_cache.shape[2], query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, end = edges[row : row + 2]
        blocks = block_table[row, : -(-length // size)].long()
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        back = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        mask = back >= 0 if causal else torch.ones_like(back, dtype=torch.bool)
        mask &= back < (sliding_window if sliding_window > 0 else length)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


# Layers look these up when they are built, and never call them on the native path.
for name in (
    "silu_and_mul",
    "mul_and_silu",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
):
    setattr(torch.ops._C, name, None)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = slots
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = store
ops.cpu_attention_with_kv_cache = attend
CustomOp.dispatch_forward = lambda self, *a, **k: self.forward_native


class Worker(CPUWorker):
    def init_device(self):
        if not torch.distributed.is_initialized():  # torch's TCP store would listen on every interface
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        super().init_device()
        self.model_runner.warming_up_model = lambda: None
