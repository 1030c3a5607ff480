"""The backward pass replays a layer, and the layer appends to the KV cache a second time.

FSDP's activation checkpointing uses torch's `checkpoint_wrapper`, which sets no transformers flag, so a training
forward makes a cache that nobody asked for. That forward now runs without one. A cache that the caller did pass,
as prefix tuning does, stays, and each replay gets a copy of it as the layer first found it.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault, Wrap

from ._checkpointing import is_wrapped
from ._models import Tensor, cache_of, is_model, submodules, takes


def make_no_cache(call: Call) -> None:
    if cache_of(call) is not None or call.get("use_cache") is False or not call.instance.training:
        return
    import torch

    if torch.is_grad_enabled() and any(is_wrapped(module) for module in submodules(call.instance)):
        call.set("use_cache", False)


def _is_cache(value: Any) -> bool:
    return hasattr(type(value), "update") and hasattr(type(value), "get_seq_length")


def _rebuilt(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a cache's containers and layers, whose tensors have gone through `convert`."""
    import torch

    if torch.is_tensor(value):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item, convert) for item in value)
    if type(value) is dict:
        return {key: _rebuilt(item, convert) for key, item in value.items()}
    if _is_cache(value):
        twin = copy.copy(value)
        vars(twin).update(_rebuilt(vars(value), convert))
        return twin
    return value


def _checkpoint_with_cache(checkpoint: Any, cache: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracked: dict[int, Tensor] = {}
    as_found = _rebuilt(
        cache, lambda tensor: tracked.setdefault(id(tensor), tensor) if tensor.requires_grad else tensor
    )
    is_replay = False

    def run(*inputs: Any, **options: Any) -> Any:
        nonlocal is_replay
        inputs, stand_ins = inputs[: len(args)], dict(zip(tracked, inputs[len(args) :], strict=True))
        if is_replay:
            twin = _rebuilt(as_found, lambda tensor: stand_ins.get(id(tensor), tensor))
            inputs = tuple(twin if value is cache else value for value in inputs)
            options = {name: twin if value is cache else value for name, value in options.items()}
        is_replay = True
        return layer(*inputs, **options)

    # Reentrant checkpointing passes gradients only to tensors among its inputs, so the cache's go there.
    return checkpoint(run, *args, *tracked.values(), **kwargs)


def replay_from_copy(call: Call) -> Any:
    import torch

    caches = [value for value in (*call.args, *call.kwargs.values()) if _is_cache(value)]
    if not caches or not torch.is_grad_enabled():
        return call.run()
    wrapper, checkpoint = call.instance, call.instance.checkpoint_fn
    wrapper.checkpoint_fn = functools.partial(_checkpoint_with_cache, checkpoint, caches[0])
    try:
        return call.run()
    finally:
        wrapper.checkpoint_fn = checkpoint


FAULT = Fault(
    id="checkpoint-replay",
    effect="Under FSDP's activation checkpointing, the backward pass crashes or gives wrong gradients.",
    remedy="A training forward makes no KV cache there, and a replay never writes to the caller's.",
    affects={"transformers": ">=4.45"},
    errors=[
        "The expanded size of the tensor (46) must match the existing size (23) at non-singleton dimension 3",
        "Recomputed values for the following tensors have different metadata than during the forward pass",
    ],
    upstream=["https://github.com/huggingface/transformers/issues/36040"],
    fixes=[
        EachClass(
            "forward", where=lambda cls: is_model(cls) and takes(cls, "forward", "use_cache"), before=make_no_cache
        ),
        Wrap(
            "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:CheckpointWrapper.forward",
            around=replay_from_copy,
        ),
    ],
    probe="gradients:under_torch_wrapper",
)
