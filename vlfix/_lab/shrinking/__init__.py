"""A tiny model of any architecture in transformers' image-text-to-text mapping, with its real processor class."""

import copy
import functools
import re
import zlib
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from vlfix._lab.shrinking.configs import BOS, EOS, PAD, small_settings
from vlfix._lab.shrinking.hints import HINTS, Hints
from vlfix._lab.shrinking.processors import processor_for
from vlfix._seams.upstream import Module, Tensor

_MOST_WEIGHTS = 20e6


def architectures() -> dict[str, str]:
    """Returns each one's model type and class name."""
    return dict(getattr(modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", {}))


def _normal(name: str, like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))).to(like)


def randomise(model: Module, only: str = "") -> Module:
    """Draws new weights. Default ones hide faults: attention is nearly uniform, and gates and adapters start shut."""
    for name, weight in [pair for pair in model.named_parameters() if only in pair[0]]:
        if weight.ndim > 1:
            fan_in = weight.shape[-1] if "experts" in name else weight[0].numel()
            # In fp32, so that an adapter which a trainer has cast is rounded once, as the reference's is.
            drawn = _normal(name, weight.float()) * (0.3 if "lora_" in name else 1.3) / fan_in**0.5
            weight.data = drawn.to(weight.dtype)
        elif name.endswith(".bias"):
            weight.data = _normal(name, weight) * 0.02
        elif not re.search(r"norm|\.ln_|A_log|dt_bias", name) and (weight.numel() == 1 or weight.abs().max() < 0.2):
            weight.data = 0.7 + _normal(name, weight) * 0.1
    return model


def _recipe(family: str, hints: Hints) -> tuple[Any, Any]:
    cls = getattr(transformers, architectures()[family])
    default = transformers.AutoConfig.for_model(family, **copy.deepcopy(hints.parts))
    settings = small_settings(default, cls, hints)
    processor = processor_for(family, settings, hints)
    config = type(default)(**settings)
    with torch.device("meta"):
        count = sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters())
    if count > _MOST_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    return config, processor


@functools.cache
def _usual_recipe(family: str) -> tuple[Any, Any]:
    return _recipe(family, HINTS.get(family, Hints()))


def tiny(family: str, hints: Hints | None = None) -> tuple[Module, Any]:
    """Returns a model in eval mode, with the same weights every time, and its processor."""
    config, processor = _recipe(family, hints) if hints else _usual_recipe(family)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = getattr(transformers, architectures()[family])._from_config(copy.deepcopy(config))
    model.generation_config.update(pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
    return randomise(model.float()).eval(), processor
