"""The decoders whose layers treat each token by itself, apart from one mixer, and how to step in between those layers.

The speed-ups hook a model only for as long as they act, so that a decode step pays nothing for them.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from vlfix._engine.call import Call, Parameters
from vlfix._engine.wrappers import stock_function
from vlfix._seams.attention import uses_flash
from vlfix._seams.models import class_of, is_model, submodules
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix.patches.speedups._repeats import NEFTUNE, has_neftune, hazard

# The census takes a step of every VLM that is built on one of these.
_PROVED = """cohere2 exaone4 gemma gemma2 gemma3 gemma4 gemma4_unified glm4v glm4v_moe glm_ocr granite llama mistral
paddleocr_vl qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe"""
_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in _PROVED.split()}
CACHE_NAMES = ("cache", "past_key_values", "past_key_value")
_OF_EVERY_TOKEN = ("output_hidden_states", "output_attentions")


def _is_layer(module: Module) -> bool:
    return class_of(module).__module__ in _MODULES and class_of(module).__name__.endswith("DecoderLayer")


def decoder_of(model: Module) -> Module | None:
    parts = [part for part in submodules(model) if {"layers", "embed_tokens"} <= part._modules.keys()]
    return next((part for part in parts if is_model(cls := class_of(part)) and cls.__module__ in _MODULES), None)


def mixers_of(decoder: Module) -> list[Module]:
    """Returns each layer's attention, or its linear attention."""
    layers = filter(_is_layer, submodules(decoder))
    return [layer._modules.get("self_attn") or layer._modules.get("linear_attn") for layer in layers]


def _is_stock(module: Module | None) -> bool:
    if module is None:
        return False
    forward = vars(module).get("_old_forward") or vars(module).get("forward") or type(module).forward
    return getattr(stock_function(getattr(forward, "__func__", forward)), "__globals__", {}).get("__name__") in _MODULES


@functools.cache
def _parameters(layer: type) -> Parameters:
    return Parameters(layer.forward)  # type: ignore[attr-defined]


def decoder_hazard(model: Module, trainer: Trainer | None) -> str | None:
    """Returns why this model's decoder cannot be run on other rows or tokens than it was given."""
    if (decoder := decoder_of(model)) is None:
        config = next(part.config for part in submodules(model) if is_model(type(part)))
        return f"the decoder of {config.model_type} is not proved"
    layers, config = list(filter(_is_layer, submodules(decoder))), decoder.config
    lacks_shared_keys = getattr(config, "num_kv_shared_layers", 0) and not all(
        "shared_kv_states" in _parameters(class_of(layer)).names for layer in layers
    )
    if len(layers) != len(decoder.layers) or lacks_shared_keys:
        return f"the layers of this {type(decoder).__name__} are not proved"
    if not all(map(_is_stock, [*layers, *mixers_of(decoder)])):
        return "another library has replaced the decoder's layers or their attention"
    if config._attn_implementation not in ("sdpa", "eager") and not uses_flash(config):
        return f"attention by {config._attn_implementation} is not proved; use sdpa"
    if any(
        kind in str(getattr(part, "rope_type", "")) for part in submodules(decoder) for kind in ("dynamic", "longrope")
    ):
        return "the rotary frequencies depend on the length of the batch"
    parallelism = getattr(getattr(trainer, "accelerator", None), "parallelism_config", None)
    if any(getattr(parallelism, f"{kind}_size", 1) > 1 for kind in ("cp", "sp", "tp")):
        return "sequence, context and tensor parallelism are not proved"
    return NEFTUNE if has_neftune(decoder) else hazard(decoder, model, trainer)


def asks_for_every_token(decoder: Module, inputs: dict[str, Any]) -> bool:
    """Says whether hooks inside the layers are to collect their states."""
    return any(inputs.get(name) or getattr(decoder.config, name, False) for name in _OF_EVERY_TOKEN)


def can_change_its_rows(cache: object) -> bool:
    is_built_in = type(cache).__module__.startswith("transformers.") and type(cache).__name__.endswith("DynamicCache")
    layers = [type(layer).__name__ for layer in getattr(cache, "layers", ())]
    return is_built_in and not getattr(cache, "offloading", False) and not any("Static" in name for name in layers)


class _Layer:
    """Takes a layer's place in its decoder's loop. It stays outside the layer's checkpoint and its sharding."""

    def __init__(self, layer: Module, run: Callable[[Call], Any]) -> None:
        self._layer, self._run, self._thread = layer, run, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return self._layer(*args, **kwargs)
        parameters = _parameters(class_of(next(filter(_is_layer, submodules(self._layer)))))
        return self._run(
            Call(lambda layer, *given, **named: layer(*given, **named), parameters, [self._layer, *args], kwargs)
        )


@contextlib.contextmanager
def round_each_layer(decoder: Module, run: Callable[[Call], Any]) -> Iterator[None]:
    # An attribute of the instance hides the module list from `forward`, and from nothing that walks the modules.
    vars(decoder)["layers"] = [_Layer(layer, run) for layer in decoder.layers]
    try:
        yield
    finally:
        del vars(decoder)["layers"]


def run_on(layer_call: Call, select: Callable[[Tensor], Tensor], spread: Callable[[Tensor], Tensor]) -> Any:
    """Runs the layer on a selection of its per-token inputs, and spreads its result over all rows.

    Each of those inputs is [..., rows or 1, length, width].
    """
    for name, value in layer_call.by_name().items():
        if name.startswith("position_embeddings") and value is not None:
            layer_call.set(name, tuple(map(select, value)))
        elif name in ("hidden_states", "per_layer_input") and value is not None:
            layer_call.set(name, select(value))
    output = layer_call.run()
    return (spread(output[0]), *output[1:]) if isinstance(output, tuple) else spread(output)
