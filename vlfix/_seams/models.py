"""What the patches need to know about a model class or call, on any release."""

import inspect
import sys
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.wrappers import beneath_opaque_wrappers, names_in, stock_function
from vlfix._seams.upstream import Cache, Config, Module


def takes(cls: type, method: str, *names: str) -> bool:
    function = beneath_opaque_wrappers(getattr(cls, method, None), cls, method)
    return callable(function) and set(names) <= set(inspect.signature(function).parameters)


def names_used(cls: type, method: str) -> set[str]:
    """Returns the variables, attributes and strings that the class's own method mentions."""
    return names_in(stock_function(beneath_opaque_wrappers(vars(cls).get(method), cls, method)))


def names_beneath(cls: type, method: str) -> set[str]:
    """Returns what a method mentions, with what the one function does to which it hands its call, as Unsloth's do."""
    function = stock_function(beneath_opaque_wrappers(vars(cls).get(method), cls, method))
    names: tuple[str, ...] = getattr(getattr(function, "__code__", None), "co_names", ())
    return names_in(stock_function(function.__globals__.get(names[0])) if len(names) == 1 else None) | names_in(
        function
    )


def is_model(cls: type) -> bool:
    return hasattr(cls, "config_class") and hasattr(cls, "from_pretrained")


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def stands_in_for_a_built_in(cls: type) -> bool:
    """Says whether the class is transformers' own, or a copy that a library has put in its place there."""
    files = (module for name, module in list(sys.modules.items()) if name.startswith("transformers.models."))
    return is_built_in(cls) or any(getattr(file, "__dict__", {}).get(cls.__name__) is cls for file in files)


def submodules(root: Module) -> list[Module]:
    """Returns `root.modules()` without building the names, which costs most of its time."""
    found, seen = [root], {id(root)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def outermost_model(root: Module) -> Module | None:
    """Returns the transformers model inside PEFT's, DDP's or the user's own wrapper."""
    return next((part for part in submodules(root) if is_model(type(part))), None)


def dropout_rates(module: Module) -> list[str]:
    """Returns the names of the module's own rates that are above zero."""
    import torch

    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return ["p"] if module.p else []
    return [name for name, value in vars(module).items() if type(value) is float and value > 0 and "drop" in name]


def has_dropout(model: Module) -> bool:
    return any(module.training and dropout_rates(module) for module in submodules(model))


def beneath_peft(model: Module) -> Module:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def text_model_of(model: Module) -> Module:
    """Returns the innermost transformers model that holds the token embeddings."""
    embeddings = model.get_input_embeddings()
    return [part for part in submodules(model) if is_model(type(part)) and embeddings in submodules(part)][-1]


def trains_its_tower(model: Module) -> bool:
    """Says whether any weight outside the text model and its head is trained."""
    parts = filter(None, (text_model_of(model), model.get_output_embeddings()))
    of_the_text = {id(weight) for part in parts for weight in part.parameters()}
    return any(weight.requires_grad and id(weight) not in of_the_text for weight in model.parameters())


def is_fsdp(cls: type) -> bool:
    return any(base.__name__ in ("FullyShardedDataParallel", "FSDPModule") for base in cls.__mro__)


def uses_fsdp(model: Module) -> bool:
    return any(map(is_fsdp, {type(module) for module in model.modules()}))


def class_of(module: Module) -> type:
    """Returns the module's class, beneath the subclass that FSDP2 makes for it."""
    cls = type(module)
    return cls.__bases__[-1] if len(cls.__bases__) > 1 and is_fsdp(cls) else cls


class Overlay:
    """An object with some attributes replaced, to pass as `self` for one call. Other threads keep the real one."""

    def __init__(self, beneath: Any, **replaced: Any) -> None:
        self._beneath, self._replaced = beneath, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._beneath, name)


def cache_of(call: Call) -> Cache:
    """Returns the KV cache argument, which 5.27 calls `cache`."""
    cache = call.get("cache")
    return call.get("past_key_values") if cache is None else cache


def is_decode_step(call: Call, length: int) -> bool:
    """Says whether this is one new token for a cached sequence. Nearly every call is, so ask this first."""
    return length == 1 and cache_of(call) is not None


def is_decoding(call: Call, length: int) -> bool:
    """Says whether the call continues a cached sequence. One-token steps are told apart without a device sync."""
    cache = cache_of(call)
    if cache is None:
        return False
    if length == 1:
        return True
    return bool(cache.get_seq_length() > 0 if hasattr(cache, "get_seq_length") else len(cache))


def token_id(config: Config, kind: str) -> int | None:
    """Returns the id of a marker such as `image`, under either of its spellings."""
    value = getattr(config, f"{kind}_token_id", None)
    if value is None:
        value = getattr(config, f"{kind}_token_index", None)
    return value if isinstance(value, int) else None
