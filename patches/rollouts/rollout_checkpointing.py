"""Rollouts lose their context when checkpointing is on.

In training mode a checkpointed layer drops the KV cache, while generate() goes on feeding only the newest token.
No gradient is taken during a rollout, so checkpointing has nothing to save there. The built-in models of the newest
releases know that; a model that tests `self.gradient_checkpointing and self.training` itself is wrong on all of them.

`eval()` is no cure, since it also changes dropout, and `use_cache=False` is slow and sometimes wrong.
"""

import threading
from collections import Counter

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.checkpointing import FLAG, FUNCTION, is_flagged, is_wrapped
from vlfix._seams.forward import is_compiling
from vlfix._seams.generate import GENERATE, with_settings
from vlfix._seams.models import is_model, submodules
from vlfix._seams.upstream import Module


def _trains_with_checkpointing(model: Module) -> bool:
    # TRL clears the flags before it calls generate(), but leaves the checkpoint function behind.
    return any(is_flagged(m) or is_wrapped(m) or (m.training and FUNCTION in vars(m)) for m in submodules(model))


def keep_cache(call: Call) -> None:
    """Turns the KV cache on for a rollout."""
    # Trainers turn the cache off in the model's config. Only the caller's own `use_cache=False` counts here.
    model, settings = call.instance, call.get("generation_config")
    if call.get("use_cache") is not None or getattr(settings, "use_cache", None) is False:
        return
    defaults = (model.config, getattr(model.config, "text_config", None), model.generation_config)
    if all(getattr(config, "use_cache", None) is not False for config in defaults):
        return
    if not _trains_with_checkpointing(model):
        return
    acted(__name__, earns_credit=False)  # without the cache, stock is only slower
    if settings is not None and settings.use_cache is None:  # 5.x deprecates keywords beside a config
        with_settings(call, use_cache=True)
    else:
        call.set("use_cache", True)


class _Paused:
    """Takes a set flag's place during a rollout. It is false only on the threads that generate."""

    def __init__(self, earlier: dict[str, object]) -> None:
        self.earlier, self.threads = earlier, Counter[int]()

    def __bool__(self) -> bool:
        import torch

        return bool(torch.is_grad_enabled()) if is_compiling() else not self.threads[threading.get_ident()]

    def __reduce__(self) -> tuple[object, ...]:
        return bool, (True,)


_lock = threading.Lock()


def without_checkpointing(call: Call) -> object:
    thread = threading.get_ident()
    flags: dict[Module, _Paused] = {}
    with _lock:
        for module in submodules(call.instance):
            state = module.__dict__
            if not isinstance(state.get(FLAG), _Paused) and is_flagged(module):
                state[FLAG] = _Paused({FLAG: state[FLAG]} if FLAG in state else {})
            if isinstance(state.get(FLAG), _Paused):
                flags[module] = state[FLAG]
                flags[module].threads[thread] += 1
    acted(__name__, any(module.training for module in flags))
    try:
        return call.run()
    finally:
        with _lock:
            for module, flag in flags.items():
                flag.threads[thread] -= 1
                if not flag.threads.total() and module.__dict__.get(FLAG) is flag:
                    del module.__dict__[FLAG]
                    module.__dict__.update(flag.earlier)


FAULT = Fault(
    id="rollout-checkpointing",
    kind="wrong",
    trigger="Generating in training mode with checkpointing on, as GRPO does.",
    effect="With checkpointing on, a rollout ignores the image or the whole prompt after its first token, or crashes.",
    remedy="generate() runs with the checkpointing flags cleared and the KV cache on.",
    affects={"transformers": ">=4.45"},
    stock_runs=[{"trl": "<0.22"}],
    errors=[
        ErrorPattern(
            "The shape of the mask [15] at index 0 does not match the shape of the indexed tensor [1] at index 0",
            inside=errors.IN_POSITIONS + errors.IN_A_ROLLOUT,
            near=errors.IN_A_ROLLOUT,
            sizes=lambda mask, _, ids, __: mask > ids == 1,
        ),
        ErrorPattern(
            "value tensor of shape [9600, 4096] cannot be broadcast to indexing result of shape [0, 4096]",
            near=errors.IN_A_ROLLOUT + ("inputs_merger",),
            sizes=lambda _, width, slots, room: slots == 0 and width == room,
        ),
        ErrorPattern(
            "output with shape [2, 2, 1, 1] doesn't match the broadcast shape [2, 2, 1, 10]",
            inside=errors.IN_A_ROLLOUT,
            sizes=lambda *sizes: sizes[2] == sizes[3] == 1,
        ),
        ErrorPattern(
            "index 14 is out of bounds for dimension 1 with size 1",
            inside=errors.IN_A_ROLLOUT + ("_trace_wrapped_higher_order_op",),
            needs_a_traceback=True,
            sizes=lambda _, __, size: size == 1,
        ),
    ],
    upstream=[
        "https://github.com/huggingface/trl/issues/3683",
        "https://github.com/huggingface/transformers/issues/31380",
        "https://github.com/EvolvingLMMs-Lab/open-r1-multimodal/issues/8",
    ],
    fixes=[
        Wrap(GENERATE, prepare=keep_cache, place=places.Generate.KEEP_CACHE, needs=("generation_config",)),
        Wrap(GENERATE, around=without_checkpointing, place=places.Generate.NO_CHECKPOINTING),
        EachClass("generate", where=is_model, around=without_checkpointing, place=places.Generate.NO_CHECKPOINTING),
    ],
)
