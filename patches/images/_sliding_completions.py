"""Refuses a loss that would attend to more of a completion than its rollout did.

Unlimited-OCR keeps the whole prompt and a window of what it has written. Without a cache it has no window. On stock it
crashes sooner, for want of the inputs that this fault's fix hands it.
"""

from collections.abc import Mapping

from vlfix._engine.call import Call
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model


def _check_the_length(call: Call) -> None:
    config, inputs = bare_model(call.instance).config.get_text_config(), call.get("inputs")
    if "reference_sliding_attention" not in (getattr(config, "layer_types", None) or ()):
        return
    mask = inputs.get("completion_mask") if isinstance(inputs, Mapping) else None
    if mask is not None and mask.sum(1).max() > config.sliding_window + 1:
        raise ValueError(
            f"vlfix: as it samples, this model sees only the last {config.sliding_window} tokens of a completion, and "
            "the loss would see them all. Keep max_completion_length within that."
        )


CHECK_SLIDING_COMPLETIONS = AtTrainer("loss", check=_check_the_length, place=places.Loss.SLIDING_COMPLETIONS)
