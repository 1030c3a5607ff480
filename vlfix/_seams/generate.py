"""`generate()`, and the order of the fixes on it."""

import copy
from typing import Any

from vlfix._engine.call import Call

MIXIN = "transformers.generation.utils:GenerationMixin"
GENERATE = f"{MIXIN}.generate"
PREPARE_INPUTS = "prepare_inputs_for_generation"

# `prepare`: the settings first, and then the inputs.
KEEP_CACHE, SAMPLING, MARKERS, IMAGE_TYPES = range(4)
# `around`, from the outside in. The blank row is innermost, so that no other fix meets it.
RANK_STATE, NO_CHECKPOINTING, BLANK_ROW = range(3)


def with_settings(call: Call, **values: Any) -> None:
    """Edits a copy of the call's generation config, which is the caller's own object."""
    settings = copy.copy(call.get("generation_config"))
    vars(settings).update(values)
    call.set("generation_config", settings)
