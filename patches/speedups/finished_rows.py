"""`generate` goes on decoding each row until the longest one ends.

The decoder now gets only the rows that have not ended. `generate` still gets logits for all, so its random draws stay
the same. Which rows have ended is copied to the host without waiting for it. On a GPU a row thus leaves a step late.
"""

import contextlib
import functools
import threading
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places, sharing
from vlfix._seams.generate import GENERATE
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.speedups import _checksums, _decoders

ID = "finished-rows"
_OTHER_SEARCHES = ("penalty_alpha", "prompt_lookup_num_tokens", "assistant_model", "custom_generate", "guidance_scale")
_OF_EVERY_ROW = ("return_dict_in_generate", "prefill_chunk_size", "dola_layers")
_BY_ROW = ("input_ids", "inputs_embeds", "per_layer_inputs", "attention_mask")


class _RowDropper:
    """Its hooks run in every decode step, so each makes as few calls as it can."""

    def __init__(self, scope: sharing.Scope, model: Module, decoder: Module, ids: Tensor, ends: list[int]) -> None:
        import torch

        self._scope, self._model, self._decoder, self._thread = scope, model, decoder, threading.get_ident()
        self._ends, self._rows = _checksums.on_device(ends, ids.device), len(ids)
        self._has_ended = ids.new_zeros(len(ids), dtype=torch.bool)
        self._on_the_host = torch.zeros(
            len(ids), dtype=torch.bool, pin_memory=ids.is_cuda and torch.cuda.is_available()
        )
        self._as_last_copied = self._on_the_host.numpy()
        self._as_last_seen, self._live = self._as_last_copied.tobytes(), list(range(len(ids)))
        self._kept: Tensor | None = None
        self._cache_name: str | None = None
        self._has_begun = False
        self._steps = self._spared = self._ended = 0
        self.hooks = contextlib.ExitStack()
        self.hooks.callback(lambda: scope.count("tokens", self._steps * self._rows, self._spared))
        self.hooks.enter_context(model.register_forward_pre_hook(self._note_the_ends, with_kwargs=True))

    def _note_the_ends(self, _: Module, __: object, inputs: dict[str, Any]) -> None:
        is_the_prefill, self._has_begun = not self._has_begun, True
        if self._cache_name is None:
            name = next((name for name in _decoders.CACHE_NAMES if inputs.get(name) is not None), "")
            if is_the_prefill and not name:  # on 5.0 the model makes its own cache
                return
            self._cache_name, self._cache = name, inputs.get(name)
            if not _decoders.can_change_its_rows(self._cache) or len(inputs["input_ids"]) != self._rows:
                disable(ID, "generate has no dynamic cache")
                return self.hooks.close()
        if not is_the_prefill and self._cache_name in inputs and inputs[self._cache_name] is self._cache:
            self._has_ended |= (inputs["input_ids"][:, -1:] == self._ends).any(1)
            self._on_the_host.copy_(self._has_ended, non_blocking=True)
            if (seen := self._as_last_copied.tobytes()) != self._as_last_seen:
                self._drop(seen)
            self._steps, self._spared = self._steps + 1, self._spared + self._ended

    def _drop(self, has_ended: bytes) -> None:
        places = [place for place, row in enumerate(self._live) if not has_ended[row]] or [0]  # other ranks may go on
        self._as_last_seen, device = has_ended, self._ends.device
        if len(places) == len(self._live):
            return
        if self._kept is None:
            acted(__name__)
            self._scope.shared.add(ID)
            head = self._model.get_output_embeddings()
            self.hooks.enter_context(self._decoder.register_forward_pre_hook(self._select, with_kwargs=True))
            self.hooks.enter_context(head.register_forward_hook(self._spread, prepend=True))
        self._cache.reorder_cache(_checksums.on_device(places, device))  # type: ignore[union-attr]
        self._live = [self._live[place] for place in places]
        self._ended = self._rows - len(self._live)
        place_of = dict(zip(self._live, range(len(places)), strict=True))
        self._kept = _checksums.on_device(self._live, device)
        self._source = _checksums.on_device([place_of.get(row, 0) for row in range(self._rows)], device)

    def _select(self, _: Module, args: object, inputs: dict[str, Any]) -> tuple[object, dict[str, Any]] | None:
        if threading.get_ident() != self._thread or self._kept is None:
            return None
        for name, value in inputs.items():
            if value is None or (name not in _BY_ROW and name != "position_ids"):
                continue
            if value.__class__ is dict:  # a mask for each type of layer
                inputs[name] = {kind: self._of_a_mask(mask) for kind, mask in value.items()}
            elif value.shape[axis := -2 if name == "position_ids" else 0] == self._rows:
                kept = self._kept if self._kept.device == value.device else self._kept.to(value.device)
                inputs[name] = value[..., kept, :] if axis else value[kept]
        return args, inputs

    def _of_a_mask(self, mask: Any) -> Any:
        return mask[self._kept.to(mask.device)] if mask is not None and mask.shape[0] == self._rows else mask  # type: ignore[union-attr]

    def _spread(self, _: Module, __: object, logits: Tensor) -> Tensor | None:
        if threading.get_ident() != self._thread:
            return None
        return logits[self._source if self._source.device == logits.device else self._source.to(logits.device)]


def _setting(call: Call, name: str) -> Any:
    return call.kwargs[name] if name in call.kwargs else getattr(call.get("generation_config"), name, None)


def decode_only_unfinished_rows(call: Call) -> object:
    scope, ids, setting = sharing.current(), call.get("input_ids"), functools.partial(_setting, call)
    if scope is None or scope.model is not call.instance or ids is None or (ends := setting("eos_token_id")) is None:
        return call.run()
    model: Any = call.instance
    reason, decoder = _decoders.decoder_hazard(model, scope.trainer), _decoders.decoder_of(model)
    is_repeated = any((setting(name) or 1) > 1 for name in ("num_beams", "num_return_sequences"))
    if is_repeated or any(map(setting, _OTHER_SEARCHES + _OF_EVERY_ROW)):
        reason = reason or "only plain sampling is proved"
    if reason or decoder is None:
        disable(ID, str(reason))
        return call.run()
    with _RowDropper(scope, model, decoder, ids, [ends] if isinstance(ends, int) else list(ends)).hooks:
        return call.run()


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Sampling completions of unequal lengths without vLLM.",
    effect="A row that has ended is decoded for as long as the longest one goes on.",
    remedy="It leaves the batch and the cache.",
    affects=sharing.RELEASES,
    requires=sharing.REQUIRES,
    trainers=sharing.TRAINERS,
    fixes=[*sharing.FOLLOW, Wrap(GENERATE, around=decode_only_unfinished_rows, place=places.Generate.FINISHED_ROWS)],
)
