"""The policy samples a vision marker, and the loss then looks for an image that is not there.

Where TRL has a guard of its own, a user's `suppress_tokens` replaces it. This one is merged with the user's.
"""

import contextlib
from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap
from vlfix._messages import announce

from ._models import submodules, takes, token_id
from ._trainer import ROLLOUT, config_of, overridden, sees_images


def _markers(trainer: Any) -> list[int]:
    kinds = ["image", "video"]
    # Without token types, get_rope_index reads the token after each opening marker, even past the end.
    classes = {type(module) for module in submodules(trainer.model)}
    if any(takes(cls, "get_rope_index") and not takes(cls, "get_rope_index", "mm_token_type_ids") for cls in classes):
        kinds.append("vision_start")
    config = config_of(trainer)
    vocabulary = getattr(getattr(config, "text_config", None) or config, "vocab_size", float("inf"))
    return [marker for kind in kinds if (marker := token_id(config, kind)) is not None and marker < vocabulary]


def suppress_markers(call: Call) -> Any:
    trainer = call.instance
    settings = getattr(trainer, "generation_config", None)
    if settings is None or getattr(trainer, "use_vllm", False) or not sees_images(trainer):
        return call.run()
    own = settings.suppress_tokens
    if own is None:
        own = getattr(getattr(trainer.model, "generation_config", None), "suppress_tokens", None)
    is_first = "_vlfix_markers" not in vars(trainer)
    if is_first:
        trainer._vlfix_markers = _markers(trainer)
    if not (added := [marker for marker in trainer._vlfix_markers if marker not in (own or ())]):
        return call.run()
    if is_first:
        announce(f"rollouts will not sample the vision markers {added}; skip sampled-markers to allow them")
    merged = {"suppress_tokens": [*(own or ()), *added]}
    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(settings, **merged))
        if isinstance(getattr(trainer, "generation_kwargs", None), dict):
            stack.enter_context(overridden(trainer, generation_kwargs=trainer.generation_kwargs | merged))
        return call.run()


FAULT = Fault(
    id="sampled-markers",
    effect="A sampled image placeholder or vision-start token crashes the run, perhaps days in.",
    remedy="Those tokens are suppressed in rollouts, beside the user's own list.",
    affects={"trl": ">=0.20"},
    errors=["Image features and image tokens do not match", "index 590 is out of bounds for dimension 0 with size 590"],
    upstream=["https://github.com/StarsfieldAI/R1-V/issues/91"],
    fixes=[Wrap(ROLLOUT, around=suppress_markers)],
    probe="settings:favoured_markers",
)
