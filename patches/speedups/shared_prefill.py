"""A rollout reads each prompt once for every completion.

Each layer now runs the distinct rows, and the cache is then dealt out to all. `generate` sees no difference, so it
draws the same tokens.
"""

import contextlib
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places, sharing
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import Overlay
from vlfix._seams.upstream import Cache, Module, Tensor
from vlfix.patches.speedups import _checksums, _decoders
from vlfix.patches.speedups._repeats import Repeats

ID = "shared-prefill"


def _rows(values: Tensor, chosen: Tensor, axis: int = 0) -> Tensor:
    """Selects on the values' own device: under a `device_map`, a layer moves its inputs after this has seen them."""
    return (
        values
        if values.shape[axis] == 1 < len(chosen) and axis
        else values.index_select(axis, chosen.to(values.device))
    )


def _repeats_in(layer_call: Call) -> Repeats:
    """Finds the rows whose states, positions and masks are equal."""
    inputs = layer_call.by_name()
    rotary = [values for name, pair in inputs.items() if name.startswith("position_embeddings") for values in pair]
    facts = [inputs["hidden_states"], *(values.movedim(-3, 0) for values in rotary)]
    facts += [inputs[name] for name in ("attention_mask", "per_layer_input") if inputs.get(name) is not None]
    checksums = [_checksums.of_entries(fact) for fact in facts if len(fact) == len(facts[0])]
    return Repeats(_checksums.joined(checksums).tolist())


class _Prefill:
    def __init__(self, scope: sharing.Scope, decoder: Module) -> None:
        self._scope, self._has_looked, self._cache = scope, False, None
        self._chosen: tuple[Tensor, Tensor] | None = None
        """The distinct rows, and each row's place among them."""
        self.hooks = contextlib.ExitStack()
        self.hooks.enter_context(decoder.register_forward_pre_hook(self._begin, with_kwargs=True))
        self.hooks.enter_context(decoder.register_forward_hook(self._end))

    def _begin(self, decoder: Module, _: object, inputs: dict[str, Any]) -> None:
        cache = next((inputs[name] for name in _decoders.CACHE_NAMES if inputs.get(name) is not None), None)
        # On 5.0 the decoder makes its own cache.
        is_fresh = inputs.get("use_cache") if cache is None else not cache.get_seq_length()
        if is_fresh and sharing.current() is self._scope and not _decoders.asks_for_every_token(decoder, inputs):
            self._cache = cache
            self.hooks.enter_context(_decoders.round_each_layer(decoder, self._run_distinct_rows))

    def _end(self, *_: object) -> None:
        self.hooks.close()
        if self._chosen and _decoders.can_change_its_rows(self._cache):
            self._cache.reorder_cache(self._chosen[1])  # type: ignore[attr-defined]

    def _for_every_row(self, cache: Cache, distinct: Tensor, source: Tensor) -> Overlay:
        """A static cache has room for all rows from the start."""

        def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            stored = cache.update(_rows(keys, source), _rows(values, source), *args, **kwargs)
            return tuple(_rows(states, distinct) for states in stored)

        return Overlay(cache, update=update)

    def _run_distinct_rows(self, call: Call) -> object:
        states = call.get("hidden_states")
        if self._cache is None:
            self._cache = next((each for each in map(call.get, _decoders.CACHE_NAMES) if each is not None), None)
        if not self._has_looked and self._cache is not None and len(states) > 1 and (repeats := _repeats_in(call)):
            self._chosen = (
                _checksums.on_device(repeats.distinct, states.device),
                _checksums.on_device(repeats.source, states.device),
            )
            acted(__name__)
            self._scope.shared.add(ID)
            self._scope.count("tokens", spared=(len(states) - len(repeats.distinct)) * states.shape[1])
        self._scope.count("tokens", 0 if self._has_looked else states.shape[:2].numel())
        self._has_looked = True
        if self._chosen is None:
            return call.run()
        distinct, source = self._chosen
        for name, axis in (("attention_mask", 0), ("position_ids", -2)):
            if (value := call.get(name)) is not None and value.shape[axis] == len(states):
                call.set(name, _rows(value, distinct, axis))
        for name in _decoders.CACHE_NAMES if not _decoders.can_change_its_rows(self._cache) else ():
            if call.get(name) is not None:
                call.set(name, self._for_every_row(call.get(name), distinct, source))
        return _decoders.run_on(call, lambda item: _rows(item, distinct, -3), lambda item: _rows(item, source))


def read_each_prompt_once(call: Call) -> object:
    if (scope := sharing.current()) is None or scope.model is not call.instance:
        return call.run()
    model: Any = call.instance
    reason, decoder = _decoders.decoder_hazard(model, scope.trainer), _decoders.decoder_of(model)
    settings = call.get("generation_config")
    if (
        decoder
        and getattr(settings, "cache_implementation", None)
        and "linear_attention" in getattr(decoder.config, "layer_types", ())
    ):
        reason = "a static cache of recurrent states is not proved"
    if reason or decoder is None:
        disable(ID, str(reason))
        return call.run()
    with _Prefill(scope, decoder).hooks:
        return call.run()


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Sampling several completions of a prompt without vLLM.",
    effect="The rollout runs a prompt through the language model once for each completion.",
    remedy="Each distinct prompt is read once, and its keys and values are copied.",
    affects=sharing.RELEASES,
    requires=sharing.REQUIRES,
    trainers=sharing.TRAINERS,
    fixes=[*sharing.FOLLOW, Wrap(GENERATE, around=read_each_prompt_once, place=places.Generate.SHARED_PREFILL)],
)
