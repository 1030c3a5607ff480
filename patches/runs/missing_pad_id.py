"""transformers 5.0 took the default `pad_token_id` away from every config, and some models still read it."""

import inspect

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._engine.wrappers import stock_function
from vlfix._seams import places
from vlfix._seams.models import is_built_in, is_model, names_used
from vlfix._seams.subject import Subject


def _reads_the_pad_id(cls: type) -> bool:
    if not is_model(cls) or not is_built_in(cls) or "pad_token_id" not in names_used(cls, "__init__"):
        return False
    return "self.padding_idx = config.pad_token_id\n" in inspect.getsource(stock_function(vars(cls)["__init__"]))


def give_the_default(call: Call) -> None:
    if (config := call.get("config")) is not None and not hasattr(config, "pad_token_id"):
        acted(__name__)
        config.pad_token_id = None


FAULT = Fault(
    id="missing-pad-id",
    kind="crash",
    trigger="Loading Qwen3-VL-MoE, or another model whose text config names no pad token.",
    effect="A model whose text config names no pad token cannot be built.",
    remedy="Its `pad_token_id` is None, as on the releases before and after.",
    affects={"transformers": ">=5.0,<5.1"},
    harms=Subject.sees_images,
    errors=["...Config' object has no attribute 'pad_token_id'"],
    fixes=[EachClass("__init__", where=_reads_the_pad_id, prepare=give_the_default, place=places.Building.PAD_ID)],
)
