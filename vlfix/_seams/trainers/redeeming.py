"""Swaps tickets, in a model's `forward` or `generate`, for what the processor makes of their rows."""

import functools
import inspect
import re
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Wrap
from vlfix._engine.wrappers import beneath_opaque_wrappers
from vlfix._seams import places
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import is_built_in, is_model, submodules, takes
from vlfix._seams.trainers.continuation import along_the_batch
from vlfix._seams.trainers.samples import Sample
from vlfix._seams.trainers.tickets import are_tickets, encoding_of, stubs_of
from vlfix._seams.upstream import Dtype, Module, Tensor

FROM_THE_PROCESSOR = "_vlfix_from_the_processor"
"""An attribute of the token types that stand in for the trainer's."""


@functools.cache
def _parameters(cls: type) -> frozenset[str]:
    return frozenset(inspect.signature(beneath_opaque_wrappers(cls.forward, cls, "forward")).parameters)  # type: ignore[attr-defined]


def inputs_taken(model: Module) -> frozenset[str]:
    """Returns the names that the model, or a model inside it, takes."""
    return frozenset().union(*(_parameters(cls) for cls in set(map(type, submodules(model))) if is_model(cls)))


def _placed(value: object, dtype: Dtype, ids: Tensor, model: Module, sample: Sample) -> Any:
    """Casts to the tickets' `dtype`, since whatever cast they met on their way was meant for the pixels."""
    import torch

    if not torch.is_tensor(value):
        return value
    if value.is_floating_point() and value.ndim > 1:
        is_own_half = value.element_size() < 4  # Llama 4's processor gives bf16, whatever the model's dtype
        value = value.to(dtype if dtype != torch.float32 or not is_own_half else model.dtype)
        value = sample.edit(value) if sample.edit else value
    return value.to(ids.device)


def _redeem(call: Call, tickets: Tensor) -> None:
    model, ids, stubs = call.instance, call.get("input_ids"), stubs_of(tickets)
    if ids is None or len(ids) != len(stubs):
        raise ValueError(
            f"vlfix: the model was given the media of {len(stubs)} rows, and other ids, or none. "
            "Index `pixel_values` with the same rows as `input_ids`."
        )
    if tickets.requires_grad:
        raise ValueError(
            "vlfix: this batch's `pixel_values` only stand for each row's media, so no gradient can reach them. "
            "Call the processor on the rows' images, and pass its output to the model."
        )
    encoded, samples = encoding_of(stubs), [stub.sample for stub in stubs]
    rows = [encoded.tokens[sample] if sample.kinds else None for sample in samples]
    processor = stubs[0].encoder.processor
    grown = [row for row, sample in enumerate(samples) if sample.has_a_tools_image]
    inputs = encoded.media | along_the_batch(rows, ids, call.get("attention_mask"), processor, model.config, grown)
    taken, takes_any = inputs_taken(model), not is_built_in(type(model)) and call.parameters.takes_any_keyword
    call.set("pixel_values", None)
    for name in ("pixel_values", "token_type_ids", "mm_token_type_ids"):  # the types are the trainer's guesses
        call.kwargs.pop(name, None)
    for name, value in inputs.items():
        is_pixels = getattr(value, "ndim", 0) > 1 and value.is_floating_point()  # a decorator may rename them
        if name in taken or takes_any or is_pixels:
            call.set(name, _placed(value, tickets.dtype, ids, model, samples[0]))
    if (types := call.get("token_type_ids")) is not None:
        setattr(types, FROM_THE_PROCESSOR, True)
    for stub in stubs:
        stub.times_redeemed += 1


def redeem(call: Call) -> None:
    if are_tickets(tickets := call.get("pixel_values")):
        import torch

        # torch.compile also traces the callees of a frame that it has given up on, and cannot trace a processor.
        torch.compiler.disable(_redeem)(call, tickets)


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
        place=places.Forward.TICKETS,
    ),
    Wrap(GENERATE, prepare=redeem, place=places.Generate.TICKETS),
)
