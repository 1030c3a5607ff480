"""transformers 5 turns its weights back into a checkpoint's older form when it saves, and some releases get that wrong.

5.4 and 5.5 undo half of a VLM's renamings, which gives names such as `model.language_model.visual`. 5.0 and 5.1 cut
Qwen3-VL-MoE's experts along the wrong axis. Both now keep the model's own form, which every later release reads.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams.models import Overlay
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.upstream import Module
from vlfix.patches.runs._saved_weights import without_containers

_REVERT = "transformers.core_model_loading:revert_weight_conversion"


def _are_half_renamed(model: Module, in_the_model: set[str], saved: set[str]) -> bool:
    """In the older form, no part of the inner model keeps its place under `model`."""
    parts = tuple(f"model.{name}." for name in getattr(model._modules.get("model"), "_modules", ()))
    have_moved = not set(map(without_containers, saved - in_the_model)).isdisjoint(
        map(without_containers, in_the_model)
    )
    return have_moved and any(name.startswith(parts) for name in saved)


def keep_the_models_names(call: Call) -> object:
    from transformers.conversion_mapping import get_model_conversion_mapping

    model, weights = call.get("model"), dict(call.get("state_dict"))
    saved: Any = call.run()
    if not names_media(type(model)) or not _are_half_renamed(model, set(weights), set(saved)):
        return saved
    acted(__name__)
    del saved  # it may hold a copy of every expert
    conversions = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model, add_legacy=False)
    call.set("model", Overlay(model, _weight_conversions=[each for each in conversions if hasattr(each, "operations")]))
    call.set("state_dict", weights)
    return call.run()


def keep_the_experts_whole(call: Call) -> object:
    if not call.get("model").config.model_type.startswith("qwen3_vl_moe"):
        return DECLINED
    acted(__name__)
    return call.get("state_dict")


FAULT = Fault(
    id="misread-weights",
    kind="wrong",
    trigger="Saving a VLM with transformers 5.4 or 5.5, or Qwen3-VL-MoE with 5.0 or 5.1.",
    setting="saving",
    effect="Other releases load some of the saved weights at random.",
    remedy="The weights are saved under the model's own names, and its experts whole.",
    affects={"transformers": ">=5.0,<5.2 or >=5.4,<5.6"},
    harms=Subject.sees_images,
    stock_runs=(),
    requires=["missing-pad-id"],
    upstream=["https://github.com/huggingface/transformers/issues/45357"],
    fixes=[
        Wrap(_REVERT, around=keep_the_models_names, needs=("model", "state_dict"), only_on={"transformers": ">=5.4"}),
        Wrap(_REVERT, replace=keep_the_experts_whole, needs=("model", "state_dict"), only_on={"transformers": "<5.2"}),
    ],
)
