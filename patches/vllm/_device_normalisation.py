"""From 0.28, vLLM rescales and normalises pixels inside its model, with the values of the saved folder.

It then ignores those values in a request.
"""

import functools
from typing import Any

from vlfix._seams.upstream import Module

SETTINGS = frozenset({"image_mean", "image_std", "do_normalize", "do_rescale", "rescale_factor"})


def normalises_on_the_device(engine: Any) -> bool:
    return bool(getattr(engine.llm_engine.model_config.multimodal_config, "mm_device_do_normalize", False))


def _write(settings: dict[str, Any], model: Module) -> bool:
    """Sets the layers that compute `pixels * weight + bias`, and says whether there is one."""
    import torch

    layers = [layer for layer in model.modules() if type(layer).__name__ == "FusedMMInputNorm"]
    factor = settings.get("rescale_factor", 1) if settings.get("do_rescale", True) else 1
    values = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
    mean, std = (torch.tensor(value, dtype=torch.float32) for value in values)
    with torch.inference_mode():
        for layer in layers:
            layer.weight.copy_(factor / std)
            layer.bias.copy_(-mean / std)
    return bool(layers)


def set_normalisation(engine: Any, settings: dict[str, Any]) -> bool:
    """Gives the engine's model these settings of an image processor, and says whether it could take them."""
    return all(engine.apply_model(functools.partial(_write, settings)))
