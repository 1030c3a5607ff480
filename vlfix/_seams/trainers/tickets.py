"""A small tensor that stands for a batch's media, under the name `pixel_values`, until it reaches the model.

A trainer shuffles, splits, repeats and casts it like any input with one entry for each row, and so it still says which
rows have arrived. The model's `forward` or `generate` then swaps it for what the processor makes of those rows.
"""

import functools
import inspect
import itertools
import re
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Wrap
from vlfix._seams.forward import MEDIA, is_compiling
from vlfix._seams.generate import GENERATE, OWN_MEDIA
from vlfix._seams.models import Module, Tensor, is_built_in, is_model, submodules, takes
from vlfix._seams.trainers.continuation import along_the_batch
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.samples import Sample

OURS = "_vlfix_from_the_processor"
"""An attribute of the token types that stand in for the trainer's."""
_BITS = 61
_numbers = itertools.count(1)


class Stub:
    """What a ticket's number leads to. It lasts as long as someone holds it."""

    def __init__(self, encoder: Encoder, sample: Sample) -> None:
        self.encoder, self.sample, self.number = encoder, sample, next(_numbers)
        _stubs[self.number] = self


class _Count(threading.local):
    redeemed = 0


_stubs: "weakref.WeakValueDictionary[int, Stub]" = weakref.WeakValueDictionary()
count = _Count()


def tickets_for(stubs: Sequence[Stub], device: Any = "cpu") -> Tensor:
    """[rows, 1, 61]: each number in binary, which no cast can round."""
    import torch

    bits = [[[stub.number >> place & 1 for place in range(_BITS)]] for stub in stubs]
    return torch.tensor(bits, dtype=torch.float32, device=device)


def are_tickets(value: Any) -> bool:
    return getattr(value, "ndim", 0) in (3, 4) and value.shape[-1] == _BITS and value.shape[-2] == 1


def stubs_of(tickets: Tensor) -> list[Stub]:
    numbers = [sum(int(bit) << place for place, bit in enumerate(row)) for row in tickets.reshape(-1, _BITS).tolist()]
    if not all(number in _stubs for number in numbers):
        raise ValueError(
            "vlfix: this batch's `pixel_values` stand for the media of its rows, and have been edited, or kept "
            "past the next rollout. Pass them on as they are, within their own step."
        )
    return [_stubs[number] for number in numbers]


@functools.cache
def _parameters(cls: type) -> frozenset[str]:
    return frozenset(inspect.signature(cls.forward).parameters)  # type: ignore[attr-defined]


def inputs_taken(model: Module) -> frozenset[str]:
    """The names that the model, or a model inside it, takes."""
    return frozenset().union(*(_parameters(cls) for cls in set(map(type, submodules(model))) if is_model(cls)))


def _placed(value: Any, tickets: Tensor, model: Module, sample: Sample) -> Any:
    """Whatever cast the tickets met on their way was meant for the pixels."""
    import torch

    if not torch.is_tensor(value):
        return value
    if value.is_floating_point() and value.ndim > 1:
        is_own_half = value.element_size() < 4  # Llama 4's processor gives bf16, whatever the model's dtype
        value = value.to(tickets.dtype if tickets.dtype != torch.float32 or not is_own_half else model.dtype)
        value = sample.edit(value) if sample.edit else value
    return value.to(tickets.device)


def _redeem(call: Call, tickets: Tensor) -> None:
    model, ids, stubs = call.instance, call.get("input_ids"), stubs_of(tickets)
    if ids is None or len(ids) != len(stubs):
        raise ValueError(
            f"vlfix: the model was given the media of {len(stubs)} rows, and other ids, or none. "
            "Index `pixel_values` with the same rows as `input_ids`."
        )
    encoder, samples = stubs[0].encoder, [stub.sample for stub in stubs]
    encoded = encoder.encode(samples)
    rows = [encoded.tokens[sample] if sample.kinds else None for sample in samples]
    inputs = encoded.media | along_the_batch(rows, ids, call.get("attention_mask"), encoder.processor, model.config)
    taken, takes_any = inputs_taken(model), not is_built_in(type(model)) and call.parameters.takes_any_keyword
    for name in ("pixel_values", "token_type_ids", "mm_token_type_ids"):  # the types are the trainer's guesses
        call.kwargs.pop(name, None)
    for name, value in inputs.items():
        is_pixels = getattr(value, "ndim", 0) > 1 and value.is_floating_point()  # a decorator may rename them
        if name in taken or takes_any or is_pixels:
            call.set(name, _placed(value, tickets.to(ids.device), model, samples[0]))
    if (types := call.get("token_type_ids")) is not None:
        setattr(types, OURS, True)
    count.redeemed += 1


def redeem(call: Call) -> None:
    if are_tickets(tickets := call.kwargs.get("pixel_values")):
        if is_compiling():
            import torch

            return torch.compiler.disable(_redeem)(call, tickets)
        _redeem(call, tickets)


def names_media(cls: type) -> bool:
    return any(re.search("pixel|image|video|audio", name) for name in _parameters(cls))


@functools.lru_cache(1)  # several faults ask in a row
def takes_media(cls: type) -> bool:
    if not is_model(cls) or not takes(cls, "forward", "input_ids"):
        return False
    return not is_built_in(cls) or names_media(cls)


REDEEM = (
    EachClass(
        "forward",
        where=takes_media,
        expects={"llava.LlavaForConditionalGeneration": ">=4.45"},
        prepare=redeem,
        order=MEDIA,
    ),
    Wrap(GENERATE, prepare=redeem, order=OWN_MEDIA),
)
