"""`generate()`, and the order of the fixes on it."""

import copy
from typing import Any

from vlfix._engine.call import Call

MIXIN = "transformers.generation.utils:GenerationMixin"
GENERATE = f"{MIXIN}.generate"
PREPARE_INPUTS = "prepare_inputs_for_generation"

# `prepare`. The media come first, since the others look for them.
BLANK_ROW, OWN_MEDIA, KEEP_CACHE, SAMPLING, MARKERS, IMAGE_TYPES, STATISTICS, STOP_TOKENS = range(8)
# `around`, from the outside in.
RANK_STATE, NO_CHECKPOINTING, AUTOCAST, SHARING = range(4)


def with_settings(call: Call, **values: Any) -> None:
    """Edits a copy of the call's generation config, which is the caller's own object."""
    settings = copy.copy(call.get("generation_config"))
    vars(settings).update(values)
    call.set("generation_config", settings)
