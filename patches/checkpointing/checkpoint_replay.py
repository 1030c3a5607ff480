"""The backward pass replays a layer, and the layer appends to the KV cache a second time.

FSDP's activation checkpointing uses torch's `checkpoint_wrapper`, which sets no transformers flag, so a training
forward makes a cache. Each replay now gets a copy of it as the layer first found it. torch's composable `checkpoint`
has no place for that, so there a forward makes no cache unless the caller asks for one.
"""

import functools
from collections.abc import Callable

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.checkpointing import is_hooked
from vlfix._seams.models import Overlay, cache_of, is_model, submodules, takes
from vlfix._seams.upstream import Cache, Module, Tensor
from vlfix.patches.checkpointing._containers import Carrier, is_cache


def make_no_cache(call: Call) -> None:
    if cache_of(call) is not None or call.get("use_cache") is not None or not call.instance.training:
        return
    import torch

    hooked = [module for module in submodules(call.instance) if is_hooked(module)] if torch.is_grad_enabled() else []
    if any(hasattr(part, "layer_idx") for module in hooked for part in submodules(module)):  # it writes to the cache
        acted(__name__)
        call.set("use_cache", False)


def _checkpoint_with_cache(
    checkpoint: Callable[..., object], cache: Cache, layer: Module, /, *args: object, **kwargs: object
) -> object:
    carrier = Carrier([cache], is_cache, only_tracked=True)

    def run(*inputs: Tensor, **options: object) -> object:
        def call_layer(caches: list[Cache]) -> object:
            positional = [caches[0] if value is cache else value for value in inputs[: len(args)]]
            return layer(
                *positional, **{name: caches[0] if value is cache else value for name, value in options.items()}
            )

        return carrier.run(call_layer, inputs[len(args) :])

    return carrier.unpack(checkpoint(run, *args, *carrier.inputs.values(), **kwargs))


def replay_from_copy(call: Call) -> None:
    import torch

    caches = [value for value in (*call.args, *call.kwargs.values()) if is_cache(value)]
    if caches and torch.is_grad_enabled():
        acted(__name__)
        checkpoint = functools.partial(_checkpoint_with_cache, call.instance.checkpoint_fn, caches[0])
        call.set("self", Overlay(call.instance, checkpoint_fn=checkpoint))


FAULT = Fault(
    id="checkpoint-replay",
    kind="wrong",
    trigger="Training under FSDP's activation checkpointing, or torch's checkpoint_wrapper.",
    setting="FSDP's activation checkpointing",
    effect="Under FSDP's activation checkpointing, the backward pass crashes or gives wrong gradients.",
    remedy="A replay reads the KV cache as the layer first found it, and never writes to it.",
    affects={"transformers": ">=4.45"},
    stock_runs=(),
    errors=[
        ErrorPattern(
            "The expanded size of the tensor (46) must match the existing size (23) at non-singleton dimension 3",
            inside=errors.IN_A_REPLAY,
            sizes=lambda keys, mask, _: keys == 2 * mask,
        ),
        ErrorPattern(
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
            place=places.Forward.CACHE,
            expects={"llama.LlamaModel": ">=4.45"},
        ),
        Wrap(
            "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:CheckpointWrapper.forward",
            prepare=replay_from_copy,
            place=places.Forward.CACHE,
        ),
    ],
)
