"""Qwen-VL's decoder layers unpack three values from their attention, where other models' had gone over to two.

A library that replaces the attention for all models of a release, as verl does on 4.53, returns two.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.forward import is_compiling
from vlfix._seams.models import Overlay, names_used
from vlfix._seams.subject import built_on
from vlfix._seams.upstream import Module

_FILES = ("transformers.models.qwen2_vl.", "transformers.models.qwen2_5_vl.", "transformers.models.qwen2_5_omni.")


def _is_replaced(attention: Module) -> bool:
    forward = vars(attention).get("forward") or type(attention).forward
    return not getattr(forward, "__module__", _FILES[0]).startswith(_FILES)


def accept_two_values(call: Call) -> None:
    """Adds the KV cache, which the attention has updated in place, as its third result."""
    layer = call.instance
    if is_compiling() or not _is_replaced(layer.self_attn):  # the look at its code would break the graph
        return

    def attend(*args: Any, **kwargs: Any) -> Any:
        outputs = layer.self_attn(*args, **kwargs)
        acted(__name__, len(outputs) == 2)
        return (*outputs, kwargs.get("past_key_value")) if len(outputs) == 2 else outputs

    call.args[0] = Overlay(layer, self_attn=attend)


def _unpacks_three(cls: type) -> bool:
    return cls.__module__.startswith(_FILES) and {"self_attn", "present_key_value"} <= names_used(cls, "forward")


FAULT = Fault(
    id="attention-outputs",
    kind="crash",
    trigger="Training Qwen2-VL or Qwen2.5-VL with a library that replaces their attention, such as verl.",
    setting="another library's attention",
    effect="The forward crashes, since the replaced attention returns two values and the layer unpacks three.",
    remedy="The layer takes either.",
    affects={"transformers": ">=4.45,<4.54"},
    harms=built_on("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni"),
    stock_runs=(),
    errors=[
        ErrorPattern(
            "not enough values to unpack (expected 3, got 2)",
            inside=["modeling_qwen2_vl.py", "modeling_qwen2_5_vl.py"],
            needs_a_traceback=True,
        )
    ],
    fixes=[
        EachClass(
            "forward",
            where=_unpacks_three,
            expects={"qwen2_vl.Qwen2VLDecoderLayer": ">=4.45"},
            prepare=accept_two_values,
            place=places.Forward.ATTENTION_OUTPUTS,
        )
    ],
)
