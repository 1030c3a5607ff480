"""CUDA's rules of placement, on real data. `cpu:N` plays `cuda:N`, and plain `cpu` is the host."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any
from unittest import mock

import accelerate
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint

from vlfix._seams.upstream import Module, Tensor

LAYOUTS: dict[str, tuple[str, ...]] = {
    "one GPU": (),
    "2 or 4 GPUs": ("layers",),
    "3B on 8 GPUs": ("tower", "layers"),
    "7B on 8 GPUs": ("embeddings", "layers", "head"),
}
"""Where `device_map="auto"` goes on to the next card: inside the tower or the layers, or before the other two."""

_HOST, _ANYWHERE = -1, 99
"""The second is for what autograd's C++ makes, whose card cannot be followed."""
_MOVING = {"to", "cpu", "type_as", "as_tensor"}
# They take tensors from two devices, or read only the shape of all but the first.
_CROSSING = {"copy_", "__get__", "__set__", "__deepcopy__", "_has_compatible_shallow_copy_type", "backward", "grad"}
_CROSSING |= {"view_as", "expand_as", "reshape_as", "split", "split_with_sizes", "tensor_split", "__format__"}
_CROSSING |= {"view", "expand", "reshape", "repeat", "narrow", "pad"}
_FACTORIES = {"arange", "linspace", "zeros", "ones", "full", "empty", "eye"}
"""They read a tensor only as a number."""
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_cards: dict[int, tuple[int, StorageWeakRef]] = {}
"""By a storage's address, which the reference keeps from being used again.

An attribute would not do: the garbage collector empties a storage's dict if it was in a cycle, though it lives on.
"""


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value if not isinstance(item, int | float) for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _storage(tensor: Tensor) -> Any:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # inside `vmap`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _named_card(values: Sequence[object]) -> int | None:
    for value in values:
        if isinstance(value, torch.device | str) and str(value).startswith("cpu"):
            index = torch.device(value).index
            return _HOST if index is None else index
    return None


class Cards(torch.overrides.TorchFunctionMode):
    """A storage remembers its card, and an operation on two devices raises."""

    def __init__(self, is_backward: bool = False) -> None:
        super().__init__()
        self._unmarked = _ANYWHERE if is_backward else _HOST

    def _card(self, tensor: Tensor) -> int:
        return _cards.get(_storage(tensor)._cdata, (self._unmarked,))[0]

    def _common_card(self, name: str, tensors: Sequence[Tensor]) -> int:
        cards = [(self._card(tensor), tensor.ndim) for tensor in tensors]
        # Scalars on the host go anywhere. So do the indexes into a tensor, and the values assigned to it.
        may_cross = name in _INDEXING
        bound = {
            card
            for place, (card, ndim) in enumerate(cards)
            if card != _ANYWHERE and not (card == _HOST and (not ndim or (may_cross and place)))
        }
        if len(bound) > 1:
            one, other, *_ = ("cpu" if card == _HOST else f"cuda:{card}" for card in sorted(bound))
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {one} and {other} in {name}")
        return max(bound or {card for card, _ in cards}, default=_HOST)

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = _tensors_in([args, list(kwargs.values())])
        first_card = self._card(tensors[0]) if tensors else _HOST
        if name == "__get__" and function.__self__ is torch.Tensor.device and first_card != _HOST:
            return torch.device("cpu", first_card)
        if name in ("numpy", "__array__") and first_card not in (_HOST, _ANYWHERE):
            raise TypeError(f"can't convert cuda:{first_card} device type tensor to numpy")
        is_a_plain_copy = name == "__setitem__" and not _tensors_in(args[1])
        if (card := _HOST if name == "cpu" else _named_card([*args, kwargs.get("device")])) is None:
            if name in _FACTORIES:
                card = _HOST
            elif name in _MOVING and tensors:
                card = self._card(tensors[-1])
            elif name in _CROSSING or name.startswith(("new_", "_foreach_", "_fused_")) or is_a_plain_copy:
                card = first_card
            else:
                card = self._common_card(name, tensors)
        result = function(*args, **kwargs)
        if name in _MOVING and tensors and first_card != card and torch.is_tensor(result):
            result = result.clone()
        given = list(map(_storage, tensors))
        for place, made in enumerate(_tensors_in(result)):
            storage = _storage(made)
            if not any(storage is other for other in given) and not (name == "__get__" and storage._cdata in _cards):
                own = self._card(tensors[place]) if name.startswith("_foreach_") else card
                _cards[storage._cdata] = own, StorageWeakRef(storage)
        return result


def _on_another_thread(run_backward: Callable[..., object]) -> Callable[..., object]:
    """On a GPU, hooks and replays run on a thread of autograd's, which has none of the caller's context variables."""

    def under_the_rules(*args: Any, **kwargs: Any) -> object:
        with Cards(is_backward=True):
            return run_backward(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> object:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(under_the_rules, *args, **kwargs).result()

    return run


def _blocks(module: Any, prefix: str = "", whole: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Yields, in order, the parts that are never split: each layer, and all that lies between the lists of layers."""
    yield from ((prefix + name, tensor) for name, tensor in module.named_parameters(recurse=False))
    yield from ((prefix + name, tensor) for name, tensor in module.named_buffers(recurse=False))
    whole = {*whole, *(getattr(module, "_no_split_modules", None) or ())}
    for name, child in module.named_children():
        has_layers = type(child).__name__ not in whole and any(
            isinstance(part, torch.nn.ModuleList) for part in child.modules()
        )
        if has_layers and not isinstance(module, torch.nn.ModuleList):
            yield from _blocks(child, f"{prefix}{name}.", whole)
        else:
            yield prefix + name, child


def device_map(model: Module, cuts: Collection[str]) -> dict[str, int]:
    blocks = dict(_blocks(model))
    embeddings = model.get_input_embeddings()
    heads = [part.get_output_embeddings() for part in model.modules() if hasattr(part, "get_output_embeddings")]
    head = next(each for each in heads if each is not None)

    def holding(module: Module) -> str:
        return next(name for name, block in blocks.items() if not torch.is_tensor(block) and module in block.modules())

    decoder = holding(embeddings).rpartition(".")[0]
    second_layers = [name for name in blocks if name.endswith(".1")]
    starts = {
        "tower": next((name for name in second_layers if not name.startswith(decoder)), None),
        "embeddings": holding(embeddings),
        "layers": next((name for name in second_layers if name.startswith(decoder)), None),
        "head": holding(head),
    }
    places, card = dict[str, int](), 0
    for name in blocks:
        card += bool(places) and name in [starts[cut] for cut in cuts]
        places[name] = card
    return places | ({holding(head): places[holding(embeddings)]} if head.weight is embeddings.weight else {})


@contextlib.contextmanager
def on_cards(model: Module, cuts: Collection[str] = ()) -> Iterator[None]:
    """Lays a model out with accelerate's own hooks. A trainer built inside with `use_cpu=False` takes card 0."""
    backward = _on_another_thread(torch.autograd._engine_run_backward)
    with (
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu:0"),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        # Checkpointing compares a device that it read inside an operation, where `Cards` is off, with one read outside.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: {"as": (x.shape, x.dtype)}),
        mock.patch.dict(_cards),
        Cards(),
    ):
        places = {name: f"cpu:{card}" for name, card in device_map(model, cuts).items()}
        for name, block in _blocks(model):
            if torch.is_tensor(block):
                block.data = block.data.to(places[name])
            else:
                block.to(places[name])
        if len(set(places.values())) > 1:
            # accelerate would move each weight again, and so untie the head.
            with mock.patch.object(accelerate.hooks, "set_module_tensor_to_device"):
                accelerate.dispatch_model(
                    model, places, main_device="cpu:0", skip_keys=model._skip_keys_device_placement
                )
        yield
