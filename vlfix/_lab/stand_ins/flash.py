"""flash-attn's two kernels, beneath transformers' own dispatch."""

import contextlib
import functools
import importlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlfix._lab.case import Unavailable
from vlfix._seams.models import Overlay
from vlfix._seams.upstream import Module, Tensor

NAMES = (
    *(f"flash_attention_{version}" for version in (2, 3, 4)),
    *(f"kernels-community/{kernel}" for kernel in ("flash-attn2", "flash-attn3", "vllm-flash-attn3", "flash-attn4")),
)
Window = tuple[int, int]


class Kernels:
    """As in flash-attn, the last query lines up with the last key, and a window of -1 has no limit on that side."""

    def __init__(self, takes_fp32: bool = False, uses_torchs_kernel: bool = False) -> None:
        self.takes_fp32 = takes_fp32
        """The real ones do not. It lets a step be judged without the noise of half precision."""
        self.uses_torchs_kernel = uses_torchs_kernel
        """Each sample goes through torch's own flash kernel, unless it needs a window or a cap."""
        self.calls: list[list[int]] = []
        """The lengths of each call's queries."""

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: Window, cap: float) -> Tensor:
        """Attends within one sample, [length, heads, width]."""
        if not self.takes_fp32 and q.dtype not in (torch.float16, torch.bfloat16):
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        if not q.dtype == k.dtype == v.dtype:
            raise RuntimeError("query, key and value must have the same dtype")
        columns = functools.partial(torch.arange, device=q.device)
        ahead = columns(len(k)) - columns(len(k) - len(q), len(k))[:, None]
        left, right = (len(k) + len(q) if size < 0 else size for size in window)
        seen = (ahead >= -left) & (ahead <= right)
        q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            is_causal = q.shape == k.shape and seen.equal(ahead <= 0)
            if self.uses_torchs_kernel and not cap and (is_causal or seen.all()):
                with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)
            else:
                scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
                scores = (scores / cap).tanh() * cap if cap else scores
                weights = scores.masked_fill(~seen, -1e30).softmax(-1) * seen  # a query with no key gives zeros
                output = (weights @ v.float()).to(q.dtype)
        return output[0].transpose(0, 1)

    def dense(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Window = (-1, -1),
        softcap: float = 0.0,
        deterministic: bool = False,
    ) -> Tensor:
        self.calls.append([q.shape[1]] * len(q))
        window = (window_size[0], 0) if causal else window_size
        return torch.stack([self._attend(*row, softmax_scale, window, softcap) for row in zip(q, k, v, strict=True)])

    def varlen(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Window = (-1, -1),
        softcap: float = 0.0,
        deterministic: bool = False,
    ) -> Tensor:
        for edges, states, longest in ((cu_seqlens_q, q, max_seqlen_q), (cu_seqlens_k, k, max_seqlen_k)):
            if edges.dtype != torch.int32 or edges[-1] != len(states) or longest < edges.diff().max():
                raise RuntimeError(f"cu_seqlens must be int32, and cover {len(states)} tokens, but is {edges}")
        self.calls.append(cu_seqlens_q.diff().tolist())
        window = (window_size[0], 0) if causal else window_size
        spans = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
        return torch.cat(
            [self._attend(q[a:b], k[c:d], v[c:d], softmax_scale, window, softcap) for (a, b), (c, d) in spans]
        )


def _unpad(states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    lengths, kept = mask.sum(1), mask.flatten().nonzero()[:, 0]
    return (
        states.flatten(0, 1)[kept],
        kept,
        torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
        int(lengths.max()),
    )


def _pad(states: Tensor, kept: Tensor, rows: int, length: int) -> Tensor:
    return states.new_zeros(rows * length, *states.shape[1:]).index_put((kept,), states).unflatten(0, (rows, length))


def _as_imported(utils: Any, kernels: Kernels) -> dict[str, object]:
    """Returns the globals of `modeling_flash_attention_utils` that hold the kernels, in each release's names."""
    dense, varlen = kernels.dense, kernels.varlen
    if not hasattr(utils, "_lazy_imports"):
        named: dict[str, object] = {"_flash_supports_window_size": True, "index_first_axis": torch.Tensor.__getitem__}
        named |= {f"flash_attn{version}_func": dense for version in ("", "_2")}
        named |= {f"flash_attn{version}_varlen_func": varlen for version in ("", "_2")}
        named |= dict.fromkeys(("pad_input", "pad_input_fa2"), _pad)
        return named | dict.fromkeys(("unpad_input", "unpad_input_fa2"), _unpad)
    paged = [None] * hasattr(utils, "_flash_with_kvcache_fn")
    is_fa3 = [False] * (not hasattr(utils, "lazy_import_flash_attention"))
    found = (dense, varlen, *paged, _pad, _unpad, *is_fa3)
    loaded = ("_flash_fn", "_flash_varlen_fn", "_pad_fn", "_unpad_fn", "_loaded_implementation")
    return {"_lazy_imports": lambda *_, **__: found} | dict.fromkeys(loaded)


def _asking_the_cpu() -> Overlay:
    """Returns the `torch` for a dispatch that asks for CUDA's autocast, whatever the device, as older releases do."""
    dtypes = dict.fromkeys(("get_autocast_dtype", "get_autocast_gpu_dtype"), lambda *_: torch.get_autocast_dtype("cpu"))
    return Overlay(torch, is_autocast_enabled=lambda *_: torch.is_autocast_enabled("cpu"), **dtypes)


def _supports_flash(model: Module) -> bool:
    return any(getattr(model, flag, False) for flag in ("_supports_flash_attn", "_supports_flash_attn_2"))


@contextlib.contextmanager
def flash_attention(model: Module, name: str = NAMES[0], **options: bool) -> Iterator[Kernels]:
    """Switches a model to flash attention, with each of its parts that supports it."""
    if not _supports_flash(model):
        raise Unavailable(f"{type(model).__name__} does not support flash attention")
    kernels, utils = Kernels(**options), importlib.import_module("transformers.modeling_flash_attention_utils")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(utils), _as_imported(utils, kernels)))
        dispatch = sys.modules.get("transformers.integrations.flash_attention")
        if dispatch and next(model.parameters()).device.type == "cpu":
            stack.enter_context(mock.patch.object(dispatch, "torch", _asking_the_cpu()))
        if name != NAMES[0]:  # loading a kernel from the Hub registers it so
            for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
                table = interface._global_mapping
                stack.enter_context(mock.patch.dict(table, {name: table[NAMES[0]]}))
        _switch(model, name)
        yield kernels


def _switch(module: Any, name: str) -> None:
    if isinstance(module, transformers.PreTrainedModel) and not _supports_flash(module):
        return
    if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
        for config in (module.config, module.config.get_text_config()):  # the text model may hold a copy of the second
            config._attn_implementation_internal = name
    if hasattr(module, "_use_flash_attention_2"):
        module._use_flash_attention_2 = True
    for child in module.children():
        _switch(child, name)
