"""transformers 5 swapped the last two axes of Qwen3-VL-MoE's experts, and the released checkpoints have the old order.

5.0 and 5.1 do not swap them while loading. Later releases go by each weight's shape, and so miss one that is square.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.subject import built_on
from vlfix._seams.upstream import Tensor

_NAMES = ("gate_up_proj", "down_proj")


def _shape(saved: Any) -> tuple[int, ...]:
    return tuple(saved.get_shape() if hasattr(saved, "get_shape") else saved.shape)


class _Swapped:
    """A weight in a safetensors file. It is read only when the loader asks, so that one at a time is in memory."""

    def __init__(self, saved: Any) -> None:
        self._saved = saved

    def get_shape(self) -> list[int]:
        experts, rows, columns = self._saved.get_shape()
        return [experts, columns, rows]

    def get_dtype(self) -> str:
        return str(self._saved.get_dtype())

    def __getitem__(self, index: object) -> Tensor:
        return self._saved[...].transpose(1, 2)[index].contiguous()


def swap_the_experts_axes(call: Call) -> None:
    config, saved = getattr(call.get("model"), "config", None), call.get("state_dict")
    if not str(getattr(config, "model_type", "")).startswith("qwen3_vl_moe"):
        return
    text = config.get_text_config()
    width, inner = text.hidden_size, text.moe_intermediate_size
    if is_loaded_within("transformers", ">=5.2") and width not in (inner, 2 * inner):
        return
    # The two weights are never both square, so together they tell the order.
    swapped = {}
    for owner in [key.removesuffix(_NAMES[0]) for key in saved if key.endswith(f"experts.{_NAMES[0]}")]:
        pair = {owner + name: saved[owner + name] for name in _NAMES if owner + name in saved}
        if [_shape(weight)[1:] for weight in pair.values()] == [(width, 2 * inner), (inner, width)]:
            swapped |= {
                key: _Swapped(weight) if hasattr(weight, "get_shape") else weight.transpose(1, 2).contiguous()
                for key, weight in pair.items()
            }
    if swapped:
        acted(__name__)
        call.set("state_dict", {**saved, **swapped})


FAULT = Fault(
    id="expert-layout",
    kind="wrong",
    trigger="Loading a Qwen3-VL-MoE that transformers 4.57 saved, on 5.0 or 5.1, or with square experts.",
    effect="The checkpoint is refused for its shapes, or a square weight of each expert loads transposed.",
    remedy="Both weights' shapes say which order the checkpoint has, and its axes are swapped if that is the old one.",
    affects={"transformers": ">=5.0"},
    harms=built_on("qwen3_vl_moe"),
    stock_runs=[{"transformers": "<5.2"}],
    requires=["missing-pad-id"],
    errors=[ErrorPattern("You set `ignore_mismatched_sizes` to `False`, thus raising an error")],
    fixes=[
        Wrap(
            "transformers.core_model_loading:convert_and_load_state_dict_in_model",
            prepare=swap_the_experts_axes,
            needs=("model", "state_dict"),
        )
    ],
)
