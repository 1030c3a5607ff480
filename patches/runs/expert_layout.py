"""transformers 5 swapped the last two axes of Qwen3-VL-MoE's experts, and the released checkpoints have the old order.

5.0 and 5.1 do not swap them while loading. Later releases go by each weight's shape, and so miss one that is square.
5.0 and 5.1 also save each expert apart, cut along the wrong axis, and later releases leave those experts at random.
"""

from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.subject import built_on
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Config, Tensor, Trainer

_NAMES = ("gate_up_proj", "down_proj")


def _shape(saved: Any) -> tuple[int, ...]:
    return tuple(saved.get_shape() if hasattr(saved, "get_shape") else saved.shape)


class _Swapped:
    """The saved weights, joined and with their axes swapped. They are read only when the loader asks for them."""

    def __init__(self, experts: list[list[Any]], shape: list[int]) -> None:
        self._experts, self._shape = experts, shape

    def get_shape(self) -> list[int]:
        return self._shape

    def get_dtype(self) -> str:
        return str(self._experts[0][0].get_dtype())

    def __getitem__(self, index: Any) -> Tensor:
        import torch

        joined = [torch.cat([part[...] for part in parts]) for parts in self._experts]
        return (torch.stack(joined) if joined[0].ndim == 2 else joined[0]).mT[index].contiguous()


def _in_the_old_order(saved: Mapping[str, Any], owner: str, text: Config) -> dict[str, list[list[str]]]:
    """Returns the keys that make up each of a layer's two weights, if they are in the old order."""
    width, inner = text.hidden_size, text.moe_intermediate_size
    shapes = {key.removeprefix(owner): _shape(weight) for key, weight in saved.items() if key.startswith(owner)}
    # The two weights are never both square, so together they tell the order.
    if [shapes.get(name, ())[1:] for name in _NAMES] == [(width, 2 * inner), (inner, width)]:
        is_missed = width in (inner, 2 * inner) or is_loaded_within("transformers", "<5.2")
        return {name: [[owner + name]] for name in _NAMES if is_missed}
    is_miscut = shapes.get("0.gate_proj.weight") == (width // 2, 2 * inner) != (inner, width)
    if not is_miscut or is_loaded_within("transformers", "<5.2"):
        return {}
    return {
        name: [[f"{owner}{expert}.{part}_proj.weight" for part in parts] for expert in range(text.num_experts)]
        for name, parts in zip(_NAMES, (("gate", "up"), ("down",)), strict=True)
    }


def swap_the_experts_axes(call: Call) -> None:
    config: Any = getattr(call.get("model"), "config", None)
    if not str(getattr(config, "model_type", "")).startswith("qwen3_vl_moe"):
        return
    text, saved = config.get_text_config(), dict(call.get("state_dict"))
    width, inner = text.hidden_size, text.moe_intermediate_size
    shapes = dict(zip(_NAMES, ([2 * inner, width], [width, inner]), strict=True))
    for owner in {key.partition(".experts.")[0] + ".experts." for key in saved if ".experts." in key}:
        for name, keys in _in_the_old_order(saved, owner, text).items():
            experts = [list(map(saved.pop, expert_keys)) for expert_keys in keys]
            swapped = _Swapped(experts, [text.num_experts, *shapes[name]])
            saved[owner + name] = swapped if hasattr(experts[0][0], "get_shape") else swapped[...]
            acted(__name__)
            call.set("state_dict", saved)


def keep_the_new_order(call: Call) -> None:
    """Under ZeRO-3 a weight has no shape to go by, so the axes are swapped whichever order they have."""
    config: Any = getattr(call.get("model"), "config", None)
    if not str(getattr(config, "model_type", "")).startswith("qwen3_vl_moe"):
        return
    width, inner = config.get_text_config().hidden_size, config.get_text_config().moe_intermediate_size
    saved = call.get("state_dict")
    shapes = [{_shape(saved[key])[1:] for key in saved if key.endswith(f".experts.{name}")} for name in _NAMES]
    if shapes == [{(2 * inner, width)}, {(width, inner)}]:
        acted(__name__)
        call.set("weight_mapping", list(filterfalse(_swaps_the_axes, call.get("weight_mapping"))))


def _swaps_the_axes(conversion: object) -> bool:
    return [type(operation).__name__ for operation in getattr(conversion, "operations", ())] == ["Transpose"]


def _may_be_transposed(trainer: Trainer, _: object) -> bool:
    """With other shapes, and whole weights, a checkpoint in the wrong order does not load at all."""
    config = bare_model(trainer).config.get_text_config()
    is_square = config.hidden_size in (config.moe_intermediate_size, 2 * config.moe_intermediate_size)
    return bool(is_square or trainer.is_deepspeed_enabled)


FAULT = Fault(
    id="expert-layout",
    kind="wrong",
    trigger="Loading Qwen3-VL-MoE on 5.0 or 5.1, from what those saved, under ZeRO-3 or with square experts.",
    effect="A Qwen3-VL-MoE checkpoint is refused for its shapes, or its experts load transposed or at random.",
    remedy="Both weights' shapes say which order the checkpoint has, and its axes are swapped if that is the old one.",
    affects={"transformers": ">=5.0"},
    harms=built_on("qwen3_vl_moe"),
    stock_runs=[{"transformers": "<5.2"}],
    requires=["missing-pad-id"],
    evidence=_may_be_transposed,
    errors=[ErrorPattern("You set `ignore_mismatched_sizes` to `False`, thus raising an error")],
    fixes=[
        Wrap(
            "transformers.core_model_loading:convert_and_load_state_dict_in_model",
            prepare=swap_the_experts_axes,
            needs=("model", "state_dict"),
        ),
        Wrap(
            "transformers.integrations.deepspeed:_apply_weight_conversions_to_state_dict",
            prepare=keep_the_new_order,
            needs=("model", "state_dict", "weight_mapping"),
            only_on={"transformers": ">=5.2"},
            feature=SEVERAL_RANKS,
        ),
    ],
)
