"""Finds where packed samples start, and writes that down in the forms that attention understands."""

from vlfix._seams.upstream import Dtype, Tensor

_STRIP = 256


def _previous(values: Tensor) -> Tensor:
    """Returns each token's left neighbour; the first token gets zero."""
    shifted = values.roll(1, -1)
    shifted[..., 0] = 0
    return shifted


def starts_from_text(text: Tensor, real: Tensor, has_mask: bool) -> Tensor:
    """Returns where a later sample starts in [rows, N] positions. Nowhere, unless they show a pack.

    A caller may repeat, skip or shift the positions of one sample. A pack goes back to 0, or, with no mask, goes back
    in a row that otherwise counts up. There, as in transformers' own rule, every other step starts a sample too.
    """
    step, follows = text - _previous(text), real & _previous(real)
    counts, restarts = follows & (step == 1), real & (real.cumsum(1) > 1) & (text == 0)
    is_regular = (counts | restarts | ~follows).all()
    goes_back = follows & (step < 0)
    drops = restarts & (goes_back | ~follows) if has_mask else goes_back | (restarts & ~follows)
    is_pack = (restarts.any() & is_regular) | (drops.any() & counts.any())
    return is_pack & (restarts | goes_back | (follows & ~counts & counts.any()))


def starts_from_grid(positions: Tensor, real: Tensor, has_mask: bool, is_video: Tensor | None) -> tuple[Tensor, Tensor]:
    """Marks where samples start in [3, rows, N] positions, and says whether that is in doubt without `is_video`.

    A sample starts where t = h = w = 0, except inside a video that opens a sample and is still at time 0.
    """
    starts = real & (real.cumsum(1) > 1) & (positions == 0).all(0)
    at_time_zero = _previous(real & (positions[0] == 0))
    if is_video is not None:
        starts = starts & ~(at_time_zero & is_video & _previous(is_video))
    is_in_doubt = (starts & at_time_zero & _previous(positions.any(0))).any() & (is_video is None)
    return starts.where(has_images(positions), starts_from_text(positions[0], real, has_mask)), is_in_doubt


def has_images(positions: Tensor) -> Tensor:
    """Says whether the positions hold an image. Three equal rows are text positions."""
    return (positions != positions[:1]).any()


def sample_numbers(starts: Tensor, real: Tensor) -> Tensor:
    """Returns 1 for a row's first sample, 2 for its second, and 0 for padding."""
    return (starts | (real & (real.cumsum(1) == 1))).cumsum(1) * real


def text_positions(numbers: Tensor) -> Tensor:
    """Returns each token's place in its own sample; padding gets 0."""
    real = numbers > 0
    seen = real.cumsum(1)
    is_first = numbers > _previous(numbers.cummax(1).values)
    return (seen - (seen * is_first).cummax(1).values) * real


def block_mask(numbers: Tensor, dtype: Dtype) -> Tensor:
    """Returns an additive causal mask [rows, 1, N, N] within each sample."""
    # Strips keep it the only tensor of that size.
    import torch

    rows, length = numbers.shape
    mask = torch.full((rows, 1, length, length), torch.finfo(dtype).min, dtype=dtype, device=numbers.device)
    order = torch.arange(length, device=numbers.device)
    for start in range(0, length, _STRIP):
        strip = slice(start, start + _STRIP)
        mask[:, 0, strip].masked_fill_((numbers[:, strip, None] == numbers[:, None]) & (order <= order[strip, None]), 0)
    return mask


def additive(allowed: Tensor, dtype: Dtype) -> Tensor:
    import torch

    return torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype).masked_fill_(allowed, 0)
