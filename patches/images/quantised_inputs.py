"""Some towers cast their pixels to the dtype of their first layer's weight. A quantised weight's is an integer.

The pixels are then cut to whole numbers, and the layer takes them without a word.
"""

import functools
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.subject import Subject
from vlfix._seams.training import BEFORE_DISTRIBUTING
from vlfix._seams.upstream import Module


def _check_the_input(name: str, handles: dict[str, Any], _: Module, args: tuple[Any, ...]) -> None:
    if args and not args[0].is_floating_point():
        raise ValueError(
            f"vlfix: the model casts the input of {name} to its quantised weight's dtype, {args[0].dtype}, which "
            "destroys it. Give BitsAndBytesConfig bnb_4bit_quant_storage=torch.bfloat16, or name that layer in "
            "llm_int8_skip_modules. (quantised-inputs)"
        )
    handles.pop(name).remove()


def watch_the_first_calls(call: Call) -> None:
    """Watches each quantised layer that lies outside the repeated blocks, until its first call."""
    model, handles = call.instance.model, dict[str, Any]()
    for name, layer in model.named_modules() if getattr(model, "is_quantized", False) else ():
        if type(layer).__module__.startswith("bitsandbytes.") and not any(map(str.isdigit, name.split("."))):
            handles[name] = layer.register_forward_pre_hook(functools.partial(_check_the_input, name, handles))


FAULT = Fault(
    id="quantised-inputs",
    kind="guard",
    trigger="Loading Cosmos 3 Edge, or another VLM whose tower starts with a linear layer, in 4 or 8 bits.",
    setting="quantisation",
    effect="A quantised tower casts the pixels to integers, and the model trains on noise.",
    remedy="The run stops at the first image, and names the setting that avoids it.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    fixes=[Wrap(BEFORE_DISTRIBUTING, prepare=watch_the_first_calls)],
)
