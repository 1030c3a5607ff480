"""The probe of merger-blocks."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.models import noise
from vlfix._lab.shrinking import tiny


def merging_error(family: str, scale_factor: int = 2) -> float:
    """A patch is 8 wide here, and an image has 16 / `scale_factor`^2 tokens."""
    model = tiny(family)[0].model
    model.config.scale_factor, width = scale_factor, model.config.text_config.hidden_size
    model.config.vision_config.update({"patch_size": 8, "image_size": 32})
    features, ids = noise(2, 16 // scale_factor**2, width, seed="features"), torch.zeros(2, 20, dtype=torch.long)
    ids[:, 1 : 1 + features.shape[1]] = model.config.image_token_id
    right = (embeddings := noise(2, 20, width, seed="embeddings")).clone()
    right[:, 1 : 1 + features.shape[1]] = features
    return gap(model.inputs_merger(input_ids=ids, inputs_embeds=embeddings, image_hidden_states=features), right)


def cases() -> Iterator[Case]:
    if (5, 19) <= RELEASE < (5, 21):  # later releases have no such method
        yield case(merging_error, "smolvlm")
