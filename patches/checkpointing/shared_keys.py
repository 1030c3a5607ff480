"""Gemma3n's later layers take their keys and values from earlier ones, but only through the KV cache.

A training forward has none, so those layers use projections of their own, which were never trained. The loss then runs
another network than the rollout. Here the keys travel in a dict that each forward makes, as they do in later releases.
"""

import sys
from types import SimpleNamespace
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.models import is_model, names_used, takes
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Tensor

_KEYWORD = "vlfix_shared_keys"


class _OnlySharing:
    """The parts of a cache that the sharing layers use, in each release's spelling."""

    def __init__(self, shared: dict[int, tuple[Tensor, Tensor]], is_source: bool) -> None:
        self.shared_layers, self._is_source = shared, is_source
        self.key_cache, self.value_cache = ({layer: pair[side] for layer, pair in shared.items()} for side in (0, 1))
        self.layers = {layer: SimpleNamespace(keys=keys, values=values) for layer, (keys, values) in shared.items()}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        if self._is_source:
            self.shared_layers[layer] = keys, values
        return keys, values


def start_sharing(call: Call) -> None:
    attentions: list[Any] = [getattr(layer, "self_attn", None) for layer in call.instance.layers]
    if sources := {
        attention.kv_shared_layer_index for attention in attentions if getattr(attention, "is_kv_shared_layer", False)
    }:
        call.kwargs |= {_KEYWORD: {}, f"{_KEYWORD}_of": frozenset(sources)}


def share_without_a_cache(call: Call) -> None:
    shared, sources = call.kwargs.pop(_KEYWORD, None), call.kwargs.pop(f"{_KEYWORD}_of", ())
    name = "past_key_values" if call.accepts("past_key_values") else "past_key_value"
    if shared is not None and call.get(name) is None:
        acted(__name__)
        call.set(name, _OnlySharing(shared, call.instance.layer_idx in sources))


def _shares_by_cache(cls: type) -> bool:
    names = names_used(cls, "forward")
    return {"is_kv_shared_layer", "kv_shared_layer_index"} <= names and "shared_kv_states" not in names


def _is_a_model_of_sharing_layers(cls: type) -> bool:
    if not is_model(cls) or not takes(cls, "forward", "per_layer_inputs") or "layers" not in names_used(cls, "forward"):
        return False
    return any(
        isinstance(value, type) and _shares_by_cache(value) for value in vars(sys.modules[cls.__module__]).values()
    )


def _shares_keys(subject: Subject) -> bool:
    shared = getattr(subject.model.config.get_text_config(), "num_kv_shared_layers", 0)
    return bool(shared) and subject.has_class(_shares_by_cache)


FAULT = Fault(
    id="shared-keys",
    kind="wrong",
    trigger="Training Gemma3n.",
    effect="Without a KV cache, Gemma3n's layers do not share their keys, so the loss runs another network.",
    remedy="The keys are shared, with or without a cache.",
    affects={"transformers": ">=4.53,<5.6"},
    harms=_shares_keys,
    upstream=["https://github.com/huggingface/transformers/issues/45253"],
    fixes=[
        EachClass(
            "forward",
            where=_is_a_model_of_sharing_layers,
            expects={"gemma3n.Gemma3nTextModel": "<5.5"},
            prepare=start_sharing,
            place=places.Forward.SHARED_KEYS,
        ),
        EachClass("forward", where=_shares_by_cache, prepare=share_without_a_cache, place=places.Forward.SHARED_KEYS),
    ],
)
