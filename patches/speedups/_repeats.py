"""Finds the repeats in a batch, and says when computing one of them for all would change the result."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from vlfix._seams.checkpointing import is_wrapped
from vlfix._seams.models import dropout_rates, submodules
from vlfix._seams.upstream import Module, Trainer
from vlfix.patches.speedups._losses import compares_its_rows

NEFTUNE = "NEFTune scales its noise by the padded length"


class Repeats:
    def __init__(self, keys: Sequence[Hashable]) -> None:
        first: dict[Hashable, int] = {}
        for place, key in enumerate(keys):
            first.setdefault(key, place)
        self.distinct = list(first.values())
        """The place of each distinct item."""
        numbers = {key: number for number, key in enumerate(first)}
        self.source = [numbers[key] for key in keys]
        """For each item, which of the distinct ones it equals."""

    def __bool__(self) -> bool:
        return len(self.distinct) < len(self.source)

    def spread(self, values: Any, sizes: Sequence[int]) -> Any:
        """Deals the distinct items' values out to all items."""
        # `sizes` is how many leading entries each distinct one has.
        import numpy
        import torch

        edges = [0, *numpy.cumsum(sizes).tolist()]
        parts = [values[start:end] for start, end in itertools.pairwise(edges)]
        parts = [parts[number] for number in self.source]
        if isinstance(values, list | tuple):
            return [entry for part in parts for entry in part]
        return torch.cat(parts) if torch.is_tensor(values) else numpy.concatenate(parts)


def content_of(value: Any) -> Hashable:
    """Returns a key that equal images share, since a dataset decodes an image anew for each of its rows."""
    if isinstance(value, list | tuple | dict):
        return tuple(map(content_of, value.items() if isinstance(value, dict) else value))
    if hasattr(value, "getpalette"):
        return value.mode, value.size, value.tobytes(), str(value.getpalette()), str(value.info)
    if hasattr(value, "tobytes"):
        return value.shape, str(value.dtype), value.tobytes()
    return value if isinstance(value, str | bytes | int | float) else id(value)


def is_noisy(part: Module) -> bool:
    """Says whether a pass draws dropout masks. The adapters of a reference pass are disabled, and draw none."""
    modules = submodules(part)
    disabled = [
        module.lora_dropout
        for module in modules
        if vars(module).get("_disable_adapters") and "lora_dropout" in module._modules
    ]
    unused = {id(each) for holder in disabled for each in submodules(holder)}
    return any(module.training and id(module) not in unused and dropout_rates(module) for module in modules)


def has_neftune(model: Module) -> bool:
    return any(module.training and vars(module).get("neftune_noise_alpha") for module in submodules(model))


def hazard(part: Module, model: Module, trainer: Trainer | None) -> str | None:
    """Returns why this part of the model cannot be run once for several rows."""
    # Rows that share a dropout mask each keep the distribution of their noise, so a sum over rows keeps its mean.
    if trainer is not None and compares_its_rows(trainer) and is_noisy(part):
        return "the model has dropout, and this loss may need each row to draw its own masks"
    everything = submodules(model)
    configs = [config for module in everything for config in vars(module).get("peft_config", {}).values()]
    if any(config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None) for config in configs):
        return "of PEFT's methods, only plain LoRA is proved"
    if any(is_wrapped(module) and part in submodules(module) for module in everything):
        return f"all of {type(part).__name__} is checkpointed as one block"
    if any(hasattr(module, "_orig_mod") or vars(module).get("_compiled_call_impl") for module in everything):
        return "the model is compiled"
    return None
