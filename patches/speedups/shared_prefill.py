"""A rollout reads each prompt once for every completion.

Each layer now runs the distinct rows, and writes their keys and values to every row of the cache. `generate` sees no
difference, so it draws the same tokens.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places, sharing
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import Overlay, cache_of
from vlfix._seams.upstream import Cache, Tensor
from vlfix.patches.speedups import _decoders

ID = "shared-prefill"
_KEYWORD = "vlfix_prefill"


class _Prefill:
    def __init__(self, scope: sharing.Scope) -> None:
        self.scope = scope
        self.rows: tuple[Tensor, Tensor] | None = None
        """The distinct rows, and each row's place among them."""
        self.has_looked = False


def say_if_unproved(call: Call) -> object:
    if (scope := sharing.current()) and scope.model and (reason := _decoders.has_no_proved_decoder(scope.model)):
        disable(ID, reason)
    return call.run()


def mark_the_prefill(call: Call) -> None:
    scope = sharing.current()
    if scope is None or scope.model is None or scope.completion_length is not None:
        return
    tokens = call.get("input_ids") if call.get("inputs_embeds") is None else call.get("inputs_embeds")
    if tokens is None or 1 in tokens.shape[:2] or ((cache := cache_of(call)) is not None and cache.get_seq_length()):
        return
    if reason := _decoders.decoder_hazard(call, scope):
        return disable(ID, reason)
    call.kwargs[_KEYWORD] = _Prefill(scope)


def _rows(values: Tensor, chosen: Tensor, axis: int = 0) -> Tensor:
    """Selects on the values' own device: under a `device_map`, a layer moves its inputs after this has seen them."""
    return values.index_select(axis, chosen.to(values.device))


def _for_every_row(cache: Cache, distinct: Tensor, source: Tensor) -> Overlay:
    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        stored = cache.update(_rows(keys, source), _rows(values, source), *args, **kwargs)
        return tuple(_rows(states, distinct) for states in stored)

    return Overlay(cache, update=update)


def run_distinct_rows(call: Call) -> object:
    if (prefill := call.kwargs.pop(_KEYWORD, None)) is None:
        return call.run()
    states = _decoders.hidden_states(call)
    if not prefill.has_looked:
        prefill.has_looked = True
        if repeats := _decoders.repeated_prompts(call, states.shape[1]):
            import torch

            prefill.rows = torch.tensor(repeats.distinct), torch.tensor(repeats.source)
            acted(__name__)
            prefill.scope.shared.add(ID)
    if prefill.rows is None:
        return call.run()
    distinct, source = (item.to(states.device) for item in prefill.rows)
    for name, axis in (("attention_mask", 0), ("position_ids", -2)):
        if (value := call.kwargs.get(name)) is not None and value.shape[axis] == len(states):
            call.kwargs[name] = _rows(value, distinct, axis)
    for name in [name for name in _decoders.CACHE_NAMES if call.kwargs.get(name) is not None]:
        call.kwargs[name] = _for_every_row(call.kwargs[name], distinct, source)
    cache = next((value._beneath for value in call.kwargs.values() if isinstance(value, Overlay)), None)
    output = _decoders.run_on(call, lambda item: _rows(item, distinct, -3), lambda item: _rows(item, source))
    # Older layers hand the cache back.
    return (
        tuple(cache if isinstance(item, Overlay) else item for item in output) if isinstance(output, tuple) else output
    )


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Sampling several completions of a prompt without vLLM.",
    effect="The rollout runs a prompt through the language model once for each completion.",
    remedy="Each distinct prompt is read once, and its keys and values are copied.",
    affects=sharing.RELEASES,
    requires=sharing.REQUIRES,
    trainers=sharing.TRAINERS,
    fixes=[
        *sharing.FOLLOW,
        Wrap(GENERATE, around=say_if_unproved, place=places.Generate.SHARED_PREFILL),
        *_decoders.at_decoder(mark_the_prefill, run_distinct_rows, place=places.Forward.SHARED_PREFILL),
    ],
)
