"""Lets flash-attn's Python and its Triton rotary kernel run on a CPU. Import this before any model.

Four things are replaced: the `flash_attn_2_cuda` module, the two attention functions, transformers' CUDA checks,
and `torch.cuda.device`.
"""

import contextlib
import itertools
import os
import sys
import types

os.environ["TRITON_INTERPRET"] = "1"
sys.modules["flash_attn_2_cuda"] = types.ModuleType("flash_attn_2_cuda")

import flash_attn  # noqa: E402
import torch  # noqa: E402
import transformers.utils  # noqa: E402

calls = []


def _attend(q, k, v, softmax_scale, causal, window_size):
    """As in flash-attn, the last query lines up with the last key, and a window of -1 has no limit on that side."""
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (len(k) + len(q) if size < 0 else size for size in window_size)
    allowed = (ahead >= -left) & (ahead <= (0 if causal else right))
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, allowed, scale=softmax_scale).transpose(0, 1)


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), deterministic=False
):
    calls.append([q.shape[1]] * len(q))
    return torch.stack([_attend(*row, softmax_scale, causal, window_size) for row in zip(q, k, v, strict=True)])


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    deterministic=False,
):
    assert (
        cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q[-1] == len(q) and max_seqlen_q >= cu_seqlens_q.diff().max()
    )
    calls.append(cu_seqlens_q.diff().tolist())
    spans = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([_attend(q[a:b], k[c:d], v[c:d], softmax_scale, causal, window_size) for (a, b), (c, d) in spans])


class _AnyDevice(contextlib.nullcontext):
    pass


flash_attn.flash_attn_func, flash_attn.flash_attn_varlen_func = flash_attn_func, flash_attn_varlen_func
torch.cuda.device = _AnyDevice
for module in (transformers.utils, transformers.utils.import_utils):
    module.is_flash_attn_2_available = lambda *_, **__: True

from transformers import PreTrainedModel  # noqa: E402


def _enable(cls, config, *_, hard_check_only=False, **__):
    config._attn_implementation = "flash_attention_2"
    return config


PreTrainedModel._check_and_enable_flash_attn_2 = classmethod(_enable)
PreTrainedModel._flash_attn_2_can_dispatch = PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
