"""The backward pass replays a layer, and the layer appends to the KV cache a second time.

FSDP's activation checkpointing uses torch's `checkpoint_wrapper`, which sets no transformers flag, so a training
forward makes a cache. Each replay now gets a copy of it as the layer first found it. torch's composable `checkpoint`
has no place for that, so there a forward makes no cache unless the caller asks for one.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Signature, Wrap
from vlfix._seams import errors
from vlfix._seams.checkpointing import is_hooked
from vlfix._seams.forward import CACHE
from vlfix._seams.models import Overlay, Tensor, cache_of, is_model, submodules, takes


def make_no_cache(call: Call) -> None:
    if cache_of(call) is not None or call.get("use_cache") is not None or not call.instance.training:
        return
    import torch

    hooked = [module for module in submodules(call.instance) if is_hooked(module)] if torch.is_grad_enabled() else []
    if any(hasattr(part, "layer_idx") for module in hooked for part in submodules(module)):  # it writes to the cache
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


def _tensors_in(cache: Any) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}
    _rebuilt(cache, lambda tensor: found.setdefault(id(tensor), tensor))
    return found


def _checkpoint_with_cache(checkpoint: Any, cache: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Reentrant checkpointing passes gradients only between its own inputs and outputs, so the cache's join them."""
    import torch

    as_found = _rebuilt(cache, lambda tensor: tensor)
    added: list[tuple[int, bool]] = []
    tracked = {key: tensor for key, tensor in _tensors_in(cache).items() if tensor.requires_grad}

    def run(*inputs: Any, **options: Any) -> Any:
        inputs, stand_ins = inputs[: len(args)], dict(zip(tracked, inputs[len(args) :], strict=True))
        own = _rebuilt(as_found, lambda tensor: stand_ins.get(id(tensor), tensor)) if added else cache
        earlier = _tensors_in(own)
        inputs = tuple(own if value is cache else value for value in inputs)
        output = layer(*inputs, **{name: own if value is cache else value for name, value in options.items()})
        written = [value for key, value in _tensors_in(own).items() if key not in earlier and value.is_floating_point()]
        written = written if torch.is_tensor(output) or type(output) is tuple else []
        added.append((len(written), torch.is_tensor(output)))
        return (*((output,) if torch.is_tensor(output) else output), *written) if written else output

    output = checkpoint(run, *args, *tracked.values(), **kwargs)
    count, is_bare = added[0]
    return output if not count else output[0] if is_bare else output[:-count]


def replay_from_copy(call: Call) -> None:
    import torch

    caches = [value for value in (*call.args, *call.kwargs.values()) if _is_cache(value)]
    if caches and torch.is_grad_enabled():
        checkpoint = functools.partial(_checkpoint_with_cache, call.instance.checkpoint_fn, caches[0])
        call.set("self", Overlay(call.instance, checkpoint_fn=checkpoint))


FAULT = Fault(
    id="checkpoint-replay",
    kind="wrong",
    trigger="Training under FSDP's activation checkpointing, or torch's checkpoint_wrapper.",
    effect="Under FSDP's activation checkpointing, the backward pass crashes or gives wrong gradients.",
    remedy="A replay reads the KV cache as the layer first found it, and never writes to it.",
    affects={"transformers": ">=4.45"},
    stock_runs=(),
    errors=[
        Signature(
            "The expanded size of the tensor (46) must match the existing size (23) at non-singleton dimension 3",
            inside=errors.IN_A_REPLAY,
            sizes=lambda keys, mask, _: keys == 2 * mask,
        ),
        Signature(
            errors.TENSOR_SIZES,
            inside=errors.IN_A_REPLAY,
            needs_a_traceback=True,
            sizes=lambda keys, mask, _: keys == 2 * mask,
        ),
        errors.RECOMPUTED,
    ],
    upstream=["https://github.com/huggingface/transformers/issues/36040"],
    fixes=[
        EachClass(
            "forward",
            where=lambda cls: is_model(cls) and takes(cls, "forward", "use_cache"),
            prepare=make_no_cache,
            order=CACHE,
            expects={"llama.LlamaModel": ">=4.45"},
        ),
        Wrap(
            "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:CheckpointWrapper.forward",
            prepare=replay_from_copy,
            order=CACHE,
        ),
    ],
)
