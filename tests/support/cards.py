"""Several GPUs on a CPU, for a model that a `device_map` has split. `cpu:N` plays `cuda:N`."""

import accelerate
import torch
from torch.utils._pytree import tree_leaves

_UNCHECKED = {"copy_", "__get__", "__set__", "__deepcopy__", "_has_compatible_shallow_copy_type", "backward"}
_UNCHECKED |= {"view_as", "expand_as", "reshape_as", "split", "split_with_sizes", "tensor_split"}


def _card(tensor):
    return getattr(tensor.untyped_storage(), "card", None)


class Cards(torch.overrides.TorchFunctionMode):
    """A storage remembers its card, and an operation on two cards raises, as in CUDA."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        if any(map(torch._C._functorch.is_batchedtensor, tensors)):  # inside `vmap` there is no storage
            return function(*args, **kwargs)
        cards = [card for card in map(_card, tensors) if card is not None]
        card = next(iter(cards), None)
        if name == "__get__" and function.__self__ is torch.Tensor.device and card is not None:
            return torch.device("cpu", card)
        places = [v for v in (*args, kwargs.get("device")) if isinstance(v, torch.device | str) and "cpu" in str(v)]
        if places or name == "cpu":
            card = torch.device(places[0]).index if places else None
        elif name in ("to", "type_as"):
            card = _card(tensors[-1])
        elif name in _UNCHECKED or name.startswith(("new_", "_foreach_")):
            card = _card(tensors[0]) if tensors else None
        elif len(set(cards)) > 1:
            raise RuntimeError(f"{name} mixes tensors of cards {sorted(set(cards))}")
        result = function(*args, **kwargs)
        if name in ("to", "cpu", "type_as", "as_tensor") and tensors and _card(tensors[0]) != card:
            result = result.clone()
        given = {id(value.untyped_storage()) for value in tensors}
        for value in filter(torch.is_tensor, tree_leaves(result)):
            if id(value.untyped_storage()) not in given and (name != "__get__" or _card(value) is None):
                value.untyped_storage().card = card
        return result


def with_the_decoder_on_card_1(model):
    """The embeddings too, as `device_map="auto"` lays a 7B model out on 8 GPUs. Call it under `Cards`."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())  # accelerate moves it alone
    parts = {f"model.{name}": part for name, part in model.model.named_children()}
    (text_name,) = (name for name, part in parts.items() if hasattr(part, "embed_tokens"))
    places = dict.fromkeys(parts.keys() - {text_name}, "cpu:0") | {"lm_head": "cpu:1"}
    for name, part in parts[text_name].named_children():
        names = [f"{name}.{index}" for index in range(len(part))] if name == "layers" else [name]
        places |= {f"{text_name}.{own}": "cpu:1" for own in names}
    for name, place in places.items():
        model.get_submodule(name).to(place)
    return accelerate.dispatch_model(model, places, main_device="cpu:0", skip_keys=model._skip_keys_device_placement)
