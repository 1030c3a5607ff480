"""A small tensor that stands for a batch's media, under the name `pixel_values`, until it reaches the model.

A trainer shuffles, splits, repeats and casts it like any input with one entry for each row, and so it still says which
rows have arrived. Each entry is a *ticket*, and leads to the *stub* that holds the row's prompt and media.
"""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any

from vlfix._seams.trainers.encoder import Encoded, Encoder
from vlfix._seams.trainers.samples import Sample
from vlfix._seams.upstream import Processor, Tensor

# No image has this shape. It has a height and a width, so that an edit of a region touches it.
_SHAPE = (17, 19)
_DIGITS = 62
# After the number come powers of two, which fp16 and bf16 hold exactly. None is zero, so a mask changes them; the small
# ones show added noise, and the large ones a clamp.
_SEAL = [(-1) ** place * 2.0 ** (place % 29 - 14) for place in range(_SHAPE[0] * _SHAPE[1] - _DIGITS)]
_stubs: "weakref.WeakValueDictionary[int, Stub]" = weakref.WeakValueDictionary()


class Stub:
    """One row's prompt and media. It lasts as long as a tensor holds its ticket."""

    def __init__(self, encoder: Encoder, sample: Sample, number: int | None = None) -> None:
        self.encoder, self.sample = encoder, sample
        # Random, so that a ticket from another rank cannot lead to one of this rank's rows.
        self.number = secrets.randbits(_DIGITS) if number is None else number
        self.is_blank = False
        """Its row only keeps the ranks in step, and its results are dropped."""
        self.times_redeemed = self.times_in_a_loss = 0
        self.encoding: tuple[list[int], Encoded] | None = None
        """The processor's output for the latest chunk that began with this row, beside the numbers of its rows."""
        _stubs[self.number] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self.encoder.processor, self.sample, self.number)


def _unpickled(processor: Processor, sample: Sample, number: int) -> Stub:
    return _stubs.get(number) or Stub(Encoder(processor), sample, number)


def _entries(number: int) -> list[float]:
    return [1.0 + (number >> place & 1) for place in range(_DIGITS)] + _SEAL


def has_the_shape(value: Any) -> bool:
    return getattr(value, "ndim", 0) >= 2 and tuple(value.shape[-2:]) == _SHAPE


def intact_stubs(tensor: Tensor) -> list[Stub | None]:
    """Returns the stub of each ticket, or None where the ticket was edited or its stub is gone."""
    if not has_the_shape(tensor):
        return [None]
    tickets = [[entry for line in ticket for entry in line] for ticket in tensor.reshape(-1, *_SHAPE).tolist()]
    numbers = [sum((entry == 2) << place for place, entry in enumerate(ticket[:_DIGITS])) for ticket in tickets]
    return [_stubs.get(n) if ticket == _entries(n) else None for n, ticket in zip(numbers, tickets, strict=True)]


def tickets_for(stubs: Sequence[Stub]) -> Tensor:
    import torch

    from vlfix._seams.trainers.ticket_tensor import holding

    entries = torch.tensor([_entries(stub.number) for stub in stubs], dtype=torch.float32, device="cpu")
    return holding(entries.view(-1, *_SHAPE), stubs)


def are_tickets(value: Any) -> bool:
    """Says whether these are tickets, or were made from tickets by an edit that has given them another shape."""
    return hasattr(value, "vlfix_stubs") or (has_the_shape(value) and value.ndim in (3, 4))


def stubs_of(tickets: Tensor) -> list[Stub]:
    if None in (stubs := intact_stubs(tickets)):
        raise ValueError(
            "vlfix: this batch's `images` or `pixel_values` are not pixels, since TRL would lose some of this model's "
            "inputs. They stand for each row's media, and have been edited, or kept outside torch. You may index, "
            "join, cast and keep them. To change an image, change it in the dataset's row, as `with_transform` does."
        )
    return [stub for stub in stubs if stub]


def encoding_of(stubs: Sequence[Stub]) -> Encoded:
    """Runs the processor on these rows, unless an earlier pass over the same rows has done so."""
    first, numbers = stubs[0], [stub.number for stub in stubs]
    if (kept := first.encoding) is None or kept[0] != numbers:
        first.encoding = kept = numbers, first.encoder.encode([stub.sample for stub in stubs])
    return kept[1]
