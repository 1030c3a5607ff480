"""The probe of image-layers."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.hints import HINTS
from vlfix._lab.steps.plan import noise_image
from vlfix._seams.upstream import Module, Tensor


def _masked_by_hand(is_image: Tensor, window: int | None, _: Module, args: Any, options: dict[str, Any]) -> Any:
    distance = torch.arange(len(is_image))[:, None] - torch.arange(len(is_image))
    is_seen = (
        distance >= 0 if window is None else ((distance >= 0) | (is_image[:, None] & is_image)) & (distance < window)
    )
    return args, options | {"attention_mask": torch.zeros(1, 1, *is_seen.shape).masked_fill(~is_seen, -1e30)}


@torch.no_grad()
def _against_masks_by_hand(family: str, window: int) -> float:
    large = {"text.use_bidirectional_attention": "vision", "text.sliding_window": window}
    model, processor = tiny(family, dataclasses.replace(HINTS[family], config=HINTS[family].config | large))
    batch = processor(
        text=[f"A {processor.image_token} here"], images=[[noise_image(0, (64, 64))]], return_tensors="pt"
    )
    found, is_image = model(**batch).logits, batch["input_ids"][0] == model.config.image_token_id
    for layer, kind in zip(model.model.language_model.layers, model.config.text_config.layer_types, strict=True):
        hook = functools.partial(_masked_by_hand, is_image, window if kind == "sliding_attention" else None)
        layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    return gap(found, model(**batch).logits)


def cases() -> Iterator[Case]:
    for family in present("gemma4"):
        for window in (512, 8):
            yield case(_against_masks_by_hand, family, window)
