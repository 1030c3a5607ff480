"""Scores a micro-batch, or one of its rows alone, through the trainer's own method."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from vlfix._engine.call import Call, Parameters
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.specs import GRPO
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix._verify.evidence import on_the_placeholders
from vlfix._verify.rows import one_row
from vlfix._verify.state import overridden

SCORING = str(GRPO.method("scoring"))
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class _Seen(Exception):
    pass


def _parameters(trainer: Trainer, base: type) -> Parameters:
    """Returns the stock method's parameters, since an override may rename them."""
    spelt_out = next(method.signature_of for method in GRPO.methods if method.signature_of)
    return Parameters(types.MethodType(getattr(base, spelt_out, None) or getattr(base, SCORING), trainer))


def call_of_the_loss(trainer: Trainer, base: type, compute_loss: Callable[[], object], model: Module) -> Call | None:
    """Returns the call with which the loss asks for its log-probs."""
    # The loss is stopped there, before it logs anything.
    method, parameters = getattr(trainer, SCORING), _parameters(trainer, base)
    calls = []

    def stop(*args: object, **kwargs: object) -> None:
        calls.append(Call(method, parameters, args, kwargs))
        raise _Seen

    with overridden(trainer, **{SCORING: stop}), contextlib.suppress(_Seen), torch.no_grad():
        compute_loss()
    for call in calls:
        call.set("model", model)
    return calls[0] if calls else None


@contextlib.contextmanager
def noting_results(trainer: Trainer) -> Iterator[list[Tensor]]:
    method, results = getattr(trainer, SCORING, None), []
    if method is None:
        yield []
        return

    def noted(*args: object, **kwargs: object) -> object:
        result = method(*args, **kwargs)
        results.append(result[0].detach().float())
        return result

    with overridden(trainer, **{SCORING: noted}):
        yield results


def call_from_batch(trainer: Trainer, base: type, batch: dict[str, object], model: Module) -> Call:
    """Builds a scoring call from a batch, for a loss that works out its log-probs elsewhere, as Liger's does."""
    parameters = _parameters(trainer, base)
    kwargs = {name: value for name, value in batch.items() if name in parameters.names}
    return Call(getattr(trainer, SCORING), parameters, (model, *joined(batch)), kwargs)


def joined(batch: dict[str, Any]) -> tuple[Tensor, Tensor, int]:
    """Returns a scoring method's ids, mask and `logits_to_keep`."""
    ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
    return ids, mask, batch["completion_ids"].shape[1]


def completion_mask(call: Call) -> Tensor:
    return call.get("attention_mask")[:, -call.get("logits_to_keep") :].bool()


def telling_rows(call: Call, pad_id: int) -> list[int]:
    """Ranks the rows: first those with a completion and an image, and of those the most padded, whatever their mask."""
    is_pad = (call.get("attention_mask") == 0) | (call.get("input_ids") == pad_id)
    padding = list(zip(is_pad[:, : -call.get("logits_to_keep")].sum(1).tolist(), is_pad.sum(1).tolist(), strict=True))
    has_completion, images = completion_mask(call).any(1).tolist(), call.get("num_images") or [1] * len(padding)
    if tickets.are_tickets(call.get("pixel_values")):
        images = [len(stub.sample.kinds) for stub in tickets.stubs_of(call.get("pixel_values"))]
    return sorted(range(len(padding)), key=lambda row: (has_completion[row], images[row] > 0, padding[row]))[::-1]


def row_alone(call: Call, row: int, image_id: int | None, most_tokens: int | None = None) -> Call | None:
    """Returns the call for one row without its padding. None when its pixels cannot be told from the other rows'."""
    if (single := one_row(call, row)) is None:
        return None
    mask, kept = single.get("attention_mask")[0], call.get("logits_to_keep")
    used = mask.nonzero()[:, 0]
    length = min(max(int(used[-1]) + 1 - (len(mask) - kept), 1), most_tokens or kept)
    is_image = single.get("input_ids") == (-1 if image_id is None else image_id)
    for name in _PER_TOKEN:
        if (value := single.get(name)) is not None:
            value = value[:, -len(mask) :]
            value = on_the_placeholders(value, is_image) if name.endswith("token_type_ids") else value
            single.set(name, value[:, int(used[0]) : len(mask) - kept + length])
    if (support := single.get("sampling_mask")) is not None:
        single.set("sampling_mask", support[:, :length])
    single.set("logits_to_keep", length)
    return single


def logps_alone(single: Call) -> Tensor:
    return single.run()[0].float()


def has_pixels(batch: Mapping[str, Any]) -> bool:
    if tickets.are_tickets(pixels := batch.get("pixel_values")):
        return any(stub.sample.kinds for stub in tickets.stubs_of(batch["pixel_values"]))
    return pixels is not None and any(batch.get("num_images") or [1])


def _negative(pixels: Tensor) -> Tensor:
    """Returns the pixels' negative, with a pattern. Zeros stay, since they may be padding."""
    pattern = torch.arange(pixels.shape[-1], device=pixels.device).sin().to(pixels.dtype)
    return torch.where(pixels != 0, pattern - pixels, pixels)


def logps_with_other_pixels(single: Call) -> Tensor:
    other, pixels = single.copy(), single.get("pixel_values")
    if tickets.are_tickets(pixels):
        stubs = [tickets.Stub(stub.encoder, replace(stub.sample, edit=_negative)) for stub in tickets.stubs_of(pixels)]
        other.set("pixel_values", tickets.tickets_for(stubs).to(pixels.device, pixels.dtype))
    elif pixels is not None:
        other.set("pixel_values", _negative(pixels))
    return logps_alone(other)
