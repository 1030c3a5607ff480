"""`generate()`, and its generation config."""

import copy
from typing import Any

from vlfix._engine.call import Call

MIXIN = "transformers.generation.utils:GenerationMixin"
GENERATE = f"{MIXIN}.generate"
PREPARE_INPUTS = "prepare_inputs_for_generation"


def with_settings(call: Call, **values: Any) -> None:
    """Edits a copy of the call's generation config, which is the caller's own object."""
    settings = copy.copy(call.get("generation_config"))
    vars(settings).update(values)
    call.set("generation_config", settings)
