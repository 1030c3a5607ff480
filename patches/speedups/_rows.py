"""What the host needs to know of a batch's rows: which share a prompt, and where their real tokens lie.

It is worked out on the device, and many micro-batches are read at once. The trainer's groups alone would not do, since
augmentation, an environment or a subclass may give each row of a group another image.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vlfix._seams.models import token_id
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.pixels import PER_IMAGE, WITH_PIXELS, entries_by_row
from vlfix._seams.trainers.samples import KINDS
from vlfix._seams.upstream import Tensor, Trainer
from vlfix.patches.speedups import _checksums
from vlfix.patches.speedups._repeats import content_of


class RowSummary(NamedTuple):
    key: int
    """It is the same for rows with the same prompt and media."""
    start: int
    end: int
    """Its real tokens are the columns from `start` up to here."""
    media: int
    """Its entries in `pixel_values`, or in its list of images."""
    has_late_media: int
    """A placeholder lies in its completion, or is its prompt's last token. It then shares nothing."""
    is_irregular: int
    """Its mask has holes, or the layout of its images is unknown."""
    has_no_advantage: int
    """And no placeholder in its completion, so that it can be left out."""


def _of_the_media(
    trainer: Trainer, batch: Mapping[str, Any], ids: Tensor
) -> tuple[list[Tensor], Tensor, Tensor | bool]:
    """Returns each row's checksums and its entries in `pixel_values`, and whether the layout is unknown."""
    import torch

    pixels, grids, none = batch.get("pixel_values"), batch.get("image_grid_thw"), ids.new_zeros(len(ids))
    images = form_of(trainer).images_in(batch)
    if isinstance(images, list) and pixels is None:
        keys, counts = [hash(content_of(row or [])) for row in images], [len(row or ()) for row in images]
        return [_checksums.on_device(keys, ids.device)], _checksums.on_device(counts, ids.device), False
    if (pixels := images if tickets.are_tickets(images) else pixels) is None:
        return [], none, False
    if tickets.are_tickets(pixels):
        samples = [stub.sample for stub in tickets.stubs_of(pixels)]
        keys = [hash(content_of([[s.media(kind) for kind in KINDS], dict(s.options), s.edit])) for s in samples]
        counts = [int(bool(sample.kinds)) for sample in samples]
        return [_checksums.on_device(keys, ids.device)], _checksums.on_device(counts, ids.device), False
    # Any numbers with the right sum will do for the patches, which are counted on the device below.
    owned = entries_by_row(batch, len(ids), [len(pixels), *[0] * (len(ids) - 1)]) if torch.is_tensor(pixels) else None
    if owned is None:
        return [], none, True
    sizes = {name: _checksums.on_device(counts, ids.device) for name, counts in owned.items()}
    if grids is not None and batch.get("num_tiles") is None:
        rows = [row for row, count in enumerate(owned["image_grid_thw"]) for _ in range(count)]
        patches = none.index_add(0, _checksums.on_device(rows, ids.device), grids.prod(-1).to(none))
        sizes |= {name: patches for name in WITH_PIXELS if name in sizes}
    checksums = [_checksums.of_runs(batch[name], sizes[name]) for name in (*WITH_PIXELS, *PER_IMAGE) if name in sizes]
    return checksums, sizes["pixel_values"], sizes["pixel_values"].sum() != len(pixels)


def are_placeholders(trainer: Trainer, ids: Tensor) -> Tensor:
    markers = [marker for kind in KINDS if (marker := token_id(bare_model(trainer).config, kind)) is not None]
    return (ids[..., None] == _checksums.on_device(markers, ids.device)).any(-1)


def described(trainer: Trainer, batch: Mapping[str, Any], ids: Tensor, mask: Tensor, completion_length: int) -> Tensor:
    """Returns [rows, the fields of a `RowSummary`], on the device. `batch` has the media, and any advantages."""
    import torch

    edge, real = ids.shape[1] - completion_length, mask.bool()
    start, columns = real.long().argmax(1), torch.arange(ids.shape[1], device=ids.device)
    end = start + real.sum(1)
    checksums, media, is_unknown = _of_the_media(trainer, batch, ids)
    has_holes = (real != ((columns >= start[:, None]) & (columns < end[:, None]))).any(1) | ~real[:, edge - 1]
    is_marker = are_placeholders(trainer, ids[:, edge - 1 :])
    advantages = batch.get("advantages")
    is_zero = real[:, 0] & False if advantages is None else (advantages.reshape(len(ids), -1) == 0).all(1)
    is_zero = is_zero & ~is_marker[:, 1:].any(1)
    key = _checksums.joined([_checksums.of_entries(ids[:, :edge]), start, *checksums])
    facts = (key, start, end, media, (is_marker & real[:, edge - 1 :]).any(1), has_holes | is_unknown, is_zero)
    return torch.stack([fact.long() for fact in facts], 1)


def of_a_batch(trainer: Trainer, batch: Mapping[str, Any]) -> Tensor:
    """Takes a batch as a rollout returns it."""
    import torch

    ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
    return described(trainer, batch, ids, mask, batch["completion_ids"].shape[1])


def is_a_batch(batch: object) -> bool:
    names = [f"{part}_{name}" for part in ("prompt", "completion") for name in ("ids", "mask")]
    return isinstance(batch, Mapping) and all(getattr(batch.get(name), "ndim", 0) == 2 for name in names)


def read(descriptions: Sequence[Tensor]) -> list[list[RowSummary]]:
    import torch

    rows = map(RowSummary._make, torch.cat(list(descriptions)).tolist())
    return [list(itertools.islice(rows, len(each))) for each in descriptions]


def without_zero_advantages(rows: Sequence[RowSummary], edge: int) -> list[RowSummary]:
    """Returns the rows as they are once `zero-advantages` has masked those completions."""
    return [row._replace(end=edge, has_late_media=0) if row.has_no_advantage else row for row in rows]
