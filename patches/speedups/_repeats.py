"""Finds the repeats in a batch, and says when computing one of them for all would change the result."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from vlfix._seams.checkpointing import is_wrapped
from vlfix._seams.models import has_dropout, submodules
from vlfix._seams.upstream import Module, Tensor

_SAMPLED_VALUES = 64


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


def repeats_among(items: Sequence[Sequence[Tensor]]) -> Repeats:
    """Finds the repeats among items, which are equal when all their tensors are."""
    # A few values of the first tensor sort them, so most are never compared.
    import torch

    def sample(values: Tensor) -> Tensor:
        return values.flatten()[torch.arange(_SAMPLED_VALUES) * (values.numel() - 1) // (_SAMPLED_VALUES - 1)]

    alike: dict[Hashable, list[int]] = {}
    keys = []
    for place, values in enumerate(torch.stack([sample(item[0].detach()) for item in items]).tolist()):
        earlier = alike.setdefault(tuple(values), [])
        keys.append(next((other for other in earlier if all(map(torch.equal, items[other], items[place]))), place))
        earlier += [place] * (keys[-1] == place)
    return Repeats(keys)


def hazard(part: Module, model: Module) -> str | None:
    """Returns why this part of the model cannot be run once for several rows."""
    if has_dropout(part):
        return f"{type(part).__name__} has dropout, which differs from row to row; set it, or lora_dropout, to 0"
    everything = submodules(model)
    configs = [config for module in everything for config in vars(module).get("peft_config", {}).values()]
    if any(config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None) for config in configs):
        return "of PEFT's methods, only plain LoRA is proved"
    if any(is_wrapped(module) and part in submodules(module) for module in everything):
        return f"all of {type(part).__name__} is checkpointed as one block"
    if any(hasattr(module, "_orig_mod") or vars(module).get("_compiled_call_impl") for module in everything):
        return "the model is compiled"
    return None
