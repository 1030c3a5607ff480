"""Runs a model with eager attention for a while, whatever it was loaded with."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from vlfix._seams.hooks import overridden
from vlfix._seams.models import submodules
from vlfix._seams.upstream import Config, Module, Tensor

_QUERIES_AT_ONCE = 512
_KERNELS_CLASS = re.compile(r"(SdpaAttention|FlashAttention2)$")


def _configs(model: Module) -> list[Config]:
    found = {id(config): config for module in submodules(model) if (config := vars(module).get("config")) is not None}
    return [config for config in found.values() if getattr(config, "_attn_implementation", None) not in (None, "eager")]


def kernels_in_use(model: Module) -> list[str]:
    return sorted({str(config._attn_implementation) for config in _configs(model)})


def _in_blocks(eager: Any, module: Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Takes a block of queries at a time. All the scores of a large image at once would not fit in memory."""
    length = query.shape[-2]
    if length <= _QUERIES_AT_ONCE or query.ndim != 4:
        return eager(module, query, key, value, *args, **kwargs)

    def block(start: int) -> Tensor:
        def cut(given: Any) -> Any:
            has_a_line_for_each_query = getattr(given, "ndim", 0) >= 3 and given.shape[-2] == length
            return given[..., start : start + _QUERIES_AT_ONCE, :] if has_a_line_for_each_query else given

        return eager(module, cut(query), key, value, *map(cut, args), **{k: cut(v) for k, v in kwargs.items()})[0]

    return torch.cat([block(start) for start in range(0, length, _QUERIES_AT_ONCE)], 1), None


@contextlib.contextmanager
def eager_attention(model: Module) -> Iterator[None]:
    # Older releases note the kernel on a layer, or have a subclass for it.
    noted = {"_use_flash_attention_2": False, "_use_sdpa": False, "_attn_implementation": "eager"}
    modules = submodules(model)
    with contextlib.ExitStack() as stack:
        for config in _configs(model):
            stack.enter_context(overridden(config, _attn_implementation_internal="eager"))
        for module in modules:
            if names := noted.keys() & vars(module).keys():
                stack.enter_context(overridden(module, **{name: noted[name] for name in names}))
            if _KERNELS_CLASS.search((cls := type(module)).__name__) and cls.__bases__[0].__name__.endswith(
                "Attention"
            ):
                stack.callback(object.__setattr__, module, "__class__", cls)
                object.__setattr__(module, "__class__", cls.__bases__[0])
        for file in {sys.modules.get(type(module).__module__) for module in modules}:
            if eager := getattr(file, "__dict__", {}).get("eager_attention_forward"):
                stack.enter_context(overridden(file, eager_attention_forward=functools.partial(_in_blocks, eager)))
        yield
