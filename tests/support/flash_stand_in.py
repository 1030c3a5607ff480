"""Lets flash-attn's Python and its Triton rotary kernel run on a CPU. Import this before any model.

These are replaced: the `flash_attn_2_cuda` module, the two attention functions, transformers' CUDA checks,
`torch.cuda.device`, and torch's check that a Triton kernel is compiled.
"""

import contextlib
import os
import sys
import types

os.environ["TRITON_INTERPRET"] = "1"
sys.modules["flash_attn_2_cuda"] = types.ModuleType("flash_attn_2_cuda")

import flash_attn  # noqa: E402
import torch  # noqa: E402
import transformers.utils  # noqa: E402

from vlfix._lab.stand_ins.flash import Kernels  # noqa: E402

kernels = Kernels(takes_fp32=True)


class _AnyDevice(contextlib.nullcontext):
    pass


flash_attn.flash_attn_func, flash_attn.flash_attn_varlen_func = kernels.dense, kernels.varlen
torch.cuda.device = _AnyDevice
torch.library.wrap_triton = lambda kernel: kernel  # torch 2.6 refuses a kernel that the interpreter runs
for module in (transformers.utils, transformers.utils.import_utils):
    module.is_flash_attn_2_available = lambda *_, **__: True

from transformers import PreTrainedModel  # noqa: E402


def _enable(cls, config, *_, hard_check_only=False, **__):
    config._attn_implementation = "flash_attention_2"
    return config


PreTrainedModel._check_and_enable_flash_attn_2 = classmethod(_enable)
PreTrainedModel._flash_attn_2_can_dispatch = PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
