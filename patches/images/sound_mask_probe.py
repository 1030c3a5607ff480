"""The probe of sound-mask."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.sounds import listener, noise_sound


@torch.no_grad()
def _its_start_alone(_: str) -> float:
    """The tower is causal, so the first frames' features do not depend on what follows."""
    model, processor = listener()
    model.set_attn_implementation("eager")
    batch = processor(text=[processor.audio_token], audio=[noise_sound(0)], return_tensors="pt")
    features, mask = batch["input_features"], batch["input_features_mask"]
    other = torch.cat([features[:, :16], -features[:, 16:]], 1)
    return gap(*(model.model.audio_tower(each, mask)[0][:, :2] for each in (features, other)))


def cases() -> Iterator[Case]:
    for family in present("gemma4"):
        yield case(_its_start_alone, family)
