"""The decoders whose layers treat each token by itself, apart from attention, and the rows that enter them alike."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fix
from vlfix._engine.wrappers import stock_function
from vlfix._seams import places
from vlfix._seams.attention import uses_flash
from vlfix._seams.models import class_of, is_model, names_used, submodules
from vlfix._seams.sharing import Scope
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.speedups._repeats import Repeats, hazard, repeats_among

# The census takes a step of every VLM that is built on one of these.
_PROVED = (
    "cohere2 gemma gemma2 gemma3 glm4v granite llama mistral qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_vl qwen3_vl_moe"
)
_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in _PROVED.split()}
CACHE_NAMES = ("cache", "past_key_values", "past_key_value")


def _is_decoder(cls: type) -> bool:
    return cls.__module__ in _MODULES and is_model(cls) and {"layers", "embed_tokens"} <= names_used(cls, "forward")


def _is_layer(cls: type) -> bool:
    return cls.__module__ in _MODULES and cls.__name__.endswith("DecoderLayer")


def is_attention(cls: type) -> bool:
    return cls.__module__ in _MODULES and cls.__name__.endswith("Attention") and "Vision" not in cls.__name__


def at_decoder(mark: Callable[[Call], None], run_layer: Callable[[Call], Any], place: places.Forward) -> list[Fix]:
    """Returns the fixes that run `mark` on each proved decoder, and `run_layer` round each of its layers."""
    # `mark` adds a keyword, which the decoder passes to each layer, and so does a layer's replay.
    return [
        EachClass("forward", where=_is_decoder, prepare=mark, place=place, expects={"llama.LlamaModel": ">=4.53"}),
        EachClass("__call__", where=_is_layer, inherited=True, around=run_layer, place=place),
    ]


def has_no_proved_decoder(model: Module) -> str | None:
    parts = submodules(model)
    if any(_is_decoder(cls) for cls in set(map(class_of, parts))):
        return None
    config = next(part.config for part in parts if is_model(type(part)))
    return f"the decoder of {config.model_type} is not proved"


def _is_stock(module: Module) -> bool:
    forward = vars(module).get("_old_forward") or vars(module).get("forward") or type(module).forward
    return getattr(stock_function(getattr(forward, "__func__", forward)), "__globals__", {}).get("__name__") in _MODULES


def decoder_hazard(call: Call, scope: Scope) -> str | None:
    decoder, parallelism = (
        call.instance,
        getattr(getattr(scope.trainer, "accelerator", None), "parallelism_config", None),
    )
    layers = [part for part in submodules(decoder) if _is_layer(class_of(part))]
    if len(layers) != len(decoder.layers) or not call.parameters.takes_any_keyword:
        return f"the layers of this {type(decoder).__name__} are not proved"
    attentions = [part for part in submodules(decoder) if is_attention(class_of(part))]
    if len(attentions) != len(layers) or not all(map(_is_stock, layers + attentions)):
        return "another library has replaced the decoder's layers or their attention"
    backend = str(decoder.config._attn_implementation)
    if backend not in ("sdpa", "eager") and not uses_flash(decoder.config):
        return f"attention by {backend} is not proved; use sdpa"
    for name in ("output_router_logits", "output_hidden_states", "output_attentions"):
        if call.get(name) or (call.get(name) is None and getattr(decoder.config, name, False)):
            return f"`{name}` asks for values of every row, as a loss that balances experts does"
    if any(getattr(parallelism, f"{kind}_size", 1) > 1 for kind in ("cp", "sp", "tp")):
        return "sequence, context and tensor parallelism are not proved"
    return hazard(decoder, scope.model or decoder)


@functools.cache
def hands_keywords_on(layer: type) -> bool:
    """Says whether the layer passes keywords to its attention. GLM-4V's first layers take any, and pass none."""
    forward = stock_function(layer.forward)  # type: ignore[attr-defined]
    name = inspect.getfullargspec(forward).varkw
    loaded = [step.argval for step in dis.get_instructions(forward) if step.opname.startswith("LOAD_FAST")]
    return any(
        name in (names if isinstance(names, tuple) else [names]) for names in loaded
    )  # Python 3.13 loads two at once


def hidden_states(layer_call: Call) -> Tensor:
    return layer_call.args[1] if len(layer_call.args) > 1 else layer_call.kwargs["hidden_states"]


def position_names(layer_call: Call) -> list[str]:
    return [name for name in layer_call.kwargs if name.startswith("position_embeddings")]


def by_row(values: Tensor, rows: int) -> Tensor:
    """Expands rotary values, [..., rows or 1, length, width], to an entry for each row."""
    return values.expand(*values.shape[:-3], rows, -1, -1)


def run_on(layer_call: Call, select: Callable[[Tensor], Tensor], spread: Callable[[Tensor], Tensor]) -> Any:
    """Runs the layer on a part of its hidden states and rotary values, and spreads its result over all rows."""
    states = hidden_states(layer_call)
    if len(layer_call.args) > 1:
        layer_call.args[1] = select(states)
    else:
        layer_call.kwargs["hidden_states"] = select(states)
    for name in position_names(layer_call):
        layer_call.kwargs[name] = tuple(select(by_row(values, len(states))) for values in layer_call.kwargs[name])
    output = layer_call.run()
    return (spread(output[0]), *output[1:]) if isinstance(output, tuple) else spread(output)


def repeated_prompts(layer_call: Call, length: int, groups: Tensor | None = None) -> Repeats | None:
    """Returns the rows whose first tokens have equal states, positions and masks. None for a call of another shape."""
    import torch

    states, mask = hidden_states(layer_call), layer_call.kwargs.get("attention_mask")
    if len(layer_call.args) > 2 or not position_names(layer_call) or not (mask is None or torch.is_tensor(mask)):
        return None
    rows = len(states)
    facts = [states[:, :length]]
    rotary = [by_row(values, rows) for name in position_names(layer_call) for values in layer_call.kwargs[name]]
    facts += [values[..., :length, :].movedim(-3, 0) for values in rotary]
    if mask is not None and len(mask) == rows:
        facts.append(mask[:, :length] if mask.ndim == 2 else mask[:, :, :length, :length])
    if groups is not None and len(groups) <= rows:  # a blank row may follow
        facts.append(torch.nn.functional.pad(groups, (0, rows - len(groups)), value=-1))
    return repeats_among(list(zip(*(fact.detach() for fact in facts), strict=True)))
