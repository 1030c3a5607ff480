"""Carries the tensors in a layer's tuples, dicts and KV cache through checkpointing, which sees only bare ones.

Reentrant checkpointing passes gradients only between its own inputs and outputs. So the tensors in these containers
join its inputs, and those that the layer stores in them join its outputs.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

from vlfix._seams.checkpointing import is_tracked
from vlfix._seams.upstream import Tensor


def is_dict(value: object) -> bool:
    return type(value) is dict or isinstance(value, UserDict)


def is_cache(value: object) -> bool:
    return hasattr(type(value), "update") and hasattr(type(value), "get_seq_length")


def needs_carrying(value: object) -> bool:
    """Says whether an argument hides a tensor of the graph. A dict may be written to, even if it is empty now."""
    if type(value) in (list, tuple):
        return any(is_tracked(tensor) and not tensor.is_leaf for tensor in Carrier([value], is_dict).inputs.values())
    return is_dict(value)


class Carrier:
    """Serves one call of a layer, and its replays. `is_store` picks the objects that the layer may write to."""

    def __init__(self, values: list[Any], is_store: Callable[[object], bool], only_tracked: bool = False) -> None:
        self._values, self._is_store = values, is_store
        self._as_found = self._mapped(values, lambda tensor: tensor)
        self.inputs = {key: t for key, t in self._tensors_in(values).items() if t.requires_grad or not only_tracked}
        self._first: tuple[list[int], bool] | None = None
        """The ids of the tensors that the first run stored, and whether the layer's own output was a bare tensor."""

    def _mapped(self, value: object, convert: Callable[[Tensor], Tensor]) -> Any:
        """Copies the containers, and passes their tensors through `convert`."""
        import torch
        from torch.utils._pytree import tree_map

        def map_leaf(leaf: Any) -> object:
            if not self._is_store(leaf):
                return convert(leaf) if torch.is_tensor(leaf) else leaf
            twin = copy.copy(leaf)
            vars(twin).update(self._mapped(vars(leaf), convert))
            return twin

        # transformers registers its caches and outputs with pytree, in ways that lose some of their attributes.
        return tree_map(map_leaf, value, is_leaf=lambda node: type(node) not in (list, tuple, dict))

    def _tensors_in(self, value: object) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        self._mapped(value, lambda tensor: found.setdefault(id(tensor), tensor))
        return found

    def run(self, layer: Callable[[list[Any]], Any], stand_ins: Sequence[Tensor]) -> object:
        """Calls the layer with the values. A replay gets copies of them as the first run found them."""
        import torch

        by_id = dict(zip(self.inputs, stand_ins, strict=True))
        values = self._mapped(self._as_found, lambda t: by_id.get(id(t), t)) if self._first else self._values
        earlier, output = self._tensors_in(values), layer(values)
        stored = self._tensors_in(list(filter(self._is_store, values)))
        stored = {key: tensor for key, tensor in stored.items() if key not in earlier and tensor.is_floating_point()}
        stored = stored if torch.is_tensor(output) or type(output) is tuple else {}
        self._first = self._first or (list(stored), torch.is_tensor(output))
        return (*((output,) if torch.is_tensor(output) else output), *stored.values()) if stored else output

    def unpack(self, output: Any) -> object:
        """Turns the checkpoint's output back into the layer's, and leaves its tracked tensors in the dicts."""
        keys, is_bare = self._first or ([], False)
        if not keys:
            return output
        tracked = dict(zip(keys, output[-len(keys) :], strict=True))
        for store in filter(is_dict, self._values):
            store.update(self._mapped(store, lambda tensor: tracked.get(id(tensor), tensor)))
        return output[0] if is_bare else output[: -len(keys)]
