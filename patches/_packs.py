"""Finds where packed samples start, and writes that down in the forms that attention understands."""

from typing import Any

from ._models import Tensor


def _previous(values: Tensor) -> Tensor:
    """Each token's left neighbour; the first token gets zero."""
    shifted = values.roll(1, -1)
    shifted[..., 0] = 0
    return shifted


def starts_from_text(text: Tensor, real: Tensor) -> Tensor:
    return real & ((text == 0) | (_previous(real) & (text <= _previous(text))))


def starts_from_grid(positions: Tensor, real: Tensor, is_video: Tensor) -> Tensor:
    """A sample starts where t = h = w = 0, except inside a video that opens a sample and is still at time 0."""
    starts = real & (positions == 0).all(0)
    at_time_zero = _previous(real & (positions[0] == 0))
    if is_video is not None:
        return starts & ~(at_time_zero & is_video & _previous(is_video))
    if (starts & at_time_zero & _previous(positions.any(0))).any():
        raise ValueError(
            "vlfix: these packed positions are ambiguous: a sample opens with a video, and a later frame looks like "
            "the start of the next sample. Pass input_ids too, or four rows of position_ids: text, t, h, w."
        )
    return starts


def sample_numbers(starts: Tensor, real: Tensor) -> Tensor:
    """1 for a row's first sample, 2 for its second, and 0 for padding."""
    return (starts | (real & (real.cumsum(1) == 1))).cumsum(1) * real


def text_positions(numbers: Tensor) -> Tensor:
    """Each token's place in its own sample; padding gets 0."""
    real = numbers > 0
    seen = real.cumsum(1)
    is_first = numbers > _previous(numbers.cummax(1).values)
    return (seen - (seen * is_first).cummax(1).values) * real


def causal_within(numbers: Tensor) -> Tensor:
    return (numbers[:, :, None] == numbers[:, None, :]).tril()[:, None]


def additive(allowed: Tensor, dtype: Any) -> Tensor:
    import torch

    return torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype).masked_fill_(allowed, 0)
