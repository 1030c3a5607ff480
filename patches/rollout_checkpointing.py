"""Rollouts lose their context when checkpointing is on.

In training mode a checkpointed layer drops the KV cache, while generate() goes on feeding only the newest token.
No gradient is taken during a rollout, so checkpointing has nothing to save there. The built-in models of the newest
releases know that; a model that tests `self.gradient_checkpointing and self.training` itself is wrong on all of them.

`eval()` is no cure, since it also changes dropout, and `use_cache=False` is slow and sometimes wrong.
"""

import copy
from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault, Wrap

from ._checkpointing import FUNCTION, is_flagged, is_wrapped, paused
from ._models import Module, is_model, submodules


def _trains_with_checkpointing(model: Module) -> bool:
    # TRL clears the flags before it calls generate(), but leaves the checkpoint function behind.
    return any(is_flagged(m) or is_wrapped(m) or (m.training and FUNCTION in vars(m)) for m in submodules(model))


def keep_cache(call: Call) -> None:
    """Trainers turn the cache off in the model's config. Only the caller's own `use_cache=False` counts here."""
    model, settings = call.instance, call.get("generation_config")
    if call.get("use_cache") is not None or getattr(settings, "use_cache", None) is False:
        return
    defaults = (model.config, getattr(model.config, "text_config", None), model.generation_config)
    if all(getattr(config, "use_cache", None) is not False for config in defaults):
        return
    if not _trains_with_checkpointing(model):
        return
    if settings is not None and settings.use_cache is None:  # 5.x deprecates keywords beside a config
        settings = copy.copy(settings)
        settings.use_cache = True
        call.set("generation_config", settings)
    else:
        call.set("use_cache", True)


def without_checkpointing(call: Call) -> Any:
    with paused(call.instance):
        return call.run()


FAULT = Fault(
    id="rollout-checkpointing",
    effect="With checkpointing on, a rollout ignores the image or the whole prompt after its first token, or crashes.",
    remedy="generate() runs with the checkpointing flags cleared and the KV cache on.",
    affects={"transformers": ">=4.45"},
    errors=[
        "The shape of the mask [15] at index 0 does not match the shape of the indexed tensor [1] at index 0",
        "shape mismatch: value tensor of shape [9600, 4096] cannot be broadcast to indexing result of shape [0, 4096]",
    ],
    upstream=[
        "https://github.com/huggingface/trl/issues/3683",
        "https://github.com/huggingface/transformers/issues/31380",
        "https://github.com/EvolvingLMMs-Lab/open-r1-multimodal/issues/8",
    ],
    fixes=[
        Wrap(
            "transformers.generation.utils:GenerationMixin.generate",
            before=keep_cache,
            around=without_checkpointing,
            needs=("generation_config",),
        ),
        EachClass("generate", where=is_model, around=without_checkpointing),
    ],
    probe="rollouts:under_checkpointing",
)
