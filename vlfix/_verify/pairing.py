"""Tells whether each row of a batch has its own image, from the pixels alone and for any layout of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.upstream import Dtype, Tensor
from vlfix._verify.calls import media_in
from vlfix._verify.spans import as_text

_SAMPLED_COLUMNS = 32
_FOUND = 0.9


def _lines(pixels: Tensor, width: int, dtype: Dtype) -> Tensor:
    """Returns a checksum of each line of pixels, or of each patch, in their order. Padding's is zero."""
    lines = pixels.detach()[..., : width : -(-width // _SAMPLED_COLUMNS)].to("cpu", dtype).float().flatten(0, -2)
    weights = torch.arange(1, lines.shape[1] + 1, device="cpu") ** 5
    sums = (lines.contiguous().view(torch.int32).long() * weights).sum(1)
    return sums.masked_fill((lines == 0).all(1) | (lines == -1).all(1), 0)


def _text_of(inputs: Mapping[str, Any]) -> str:
    """Returns the first row's tokens, without a BOS that one side may lack."""
    ids, mask = inputs["input_ids"][0], inputs.get("attention_mask")
    return as_text((ids[mask[0].bool()] if torch.is_tensor(mask) and mask.ndim == 2 else ids)[1:].tolist())


def _places(lines: Tensor, of_one_image: Tensor) -> tuple[int, float] | None:
    """Returns where the first copy of these lines is among the batch's, and how many copies there are."""
    if torch.isin(of_one_image, lines).float().mean() < _FOUND:
        return None
    hits = torch.isin(lines, of_one_image).nonzero()[:, 0]
    return int(hits[: len(of_one_image)].median()), len(hits) / len(of_one_image)


def has_swapped_images(samples: Sequence[Mapping[str, Any]], batch: Mapping[str, Any]) -> bool:
    """Says whether the batch's images are those of its samples, in another order than its tokens or with one repeated.

    An image that has been changed on its way, as by an augmentation, is no evidence. Nor are two equal texts.
    """
    name, pixels = next(iter(media_in(batch).items()), ("", None))
    samples = [sample for sample in samples if torch.is_tensor(sample.get(name)) and "input_ids" in sample]
    if len(samples) < 2 or not torch.is_tensor(pixels) or are_tickets(pixels) or "input_ids" not in batch:
        return False
    width = min(pixels.shape[-1], *(sample[name].shape[-1] for sample in samples))
    lines, text = _lines(pixels, width, pixels.dtype), as_text(batch["input_ids"].flatten().tolist())
    distinct = {(_text_of(each), tuple(_lines(each[name], width, pixels.dtype).tolist())): None for each in samples}
    found, is_one_missing, is_one_repeated = [], False, False
    for tokens, sums in distinct:
        others = [key for key in distinct if key != (tokens, sums)]
        shared = {0}.union(*(other_sums for _, other_sums in others))
        unshared = [each for each in sums if each not in shared]
        if not unshared or tokens not in text or any(tokens in other for other, _ in others):
            continue
        if (places := _places(lines, torch.tensor(unshared, device="cpu"))) is None:
            is_one_missing = True
        else:
            found.append((text.find(tokens), places[0]))
            is_one_repeated |= places[1] >= text.count(tokens) + _FOUND
    return sorted(found) != sorted(found, key=lambda pair: pair[1]) or (is_one_missing and is_one_repeated)
