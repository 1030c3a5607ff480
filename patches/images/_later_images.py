"""Refuses a loss in which a turn would see an image that a tool returned only after it.

Some families, such as Molmo2, let all image tokens of a row attend to each other. One pass over a whole conversation
then shows the first turn the later images, which its rollout never had. The model's own attention mask is the evidence.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from vlfix._engine.call import Call
from vlfix._seams import places
from vlfix._seams.models import is_model, submodules
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.upstream import Module, Tensor


def _turn_numbers(inputs: Mapping[str, Any]) -> Tensor:
    """Returns [rows, N]: how many sampled tokens lie before each token."""
    # No token may attend to one with a higher number.
    import torch

    is_sampled = inputs["tool_mask"] * inputs["completion_mask"]
    return torch.nn.functional.pad(is_sampled.cumsum(1) - is_sampled, (inputs["prompt_ids"].shape[1], 0))


def _check_the_mask(turns: Tensor, is_real: Tensor, model: Module, _: object, kwargs: dict[str, object]) -> None:
    masks: Any = kwargs.get("attention_mask")
    for mask in masks.values() if isinstance(masks, Mapping) else [masks]:
        if getattr(mask, "ndim", 0) != 4 or (len(mask), *mask.shape[2:]) != (*turns.shape, turns.shape[1]):
            continue
        for row, numbers, real in zip(mask[:, 0], turns.to(mask.device), is_real.to(mask.device), strict=True):
            attends = row > -1e4 if row.is_floating_point() else row.bool()
            if (attends & (numbers[:, None] < numbers) & real[:, None] & real).any():
                raise ValueError(
                    f"vlfix: in {type(model).__name__}, all images of a row attend to each other, so the loss would "
                    "show an earlier turn the image that a tool returned later. Let the tools return text, or train "
                    "a family whose images attend only within themselves, such as Qwen-VL or Gemma3."
                )


def _watch_the_masks(call: Call) -> object:
    inputs = call.get("inputs")
    if not isinstance(inputs, Mapping) or inputs.get("tool_mask") is None:
        return call.run()
    if inputs.get(form_of(call.instance).media_key) is None:
        return call.run()
    if not getattr(call.instance, "tools", None) or inputs["tool_mask"].all():
        return call.run()
    import torch

    is_real = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1).bool()
    check = functools.partial(_check_the_mask, _turn_numbers(inputs), is_real)
    with contextlib.ExitStack() as hooks:
        for part in [part for part in submodules(call.instance.model) if is_model(type(part))]:
            hooks.enter_context(part.register_forward_pre_hook(check, with_kwargs=True))
        return call.run()


CHECK_LATER_IMAGES = AtTrainer(
    "loss", around=_watch_the_masks, place=places.Loss.LATER_IMAGES, only_on={"trl": ">=1.1"}
)
