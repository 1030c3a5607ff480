"""Whether the collator hands on the media of a dataset's rows, each beside its own text."""

import io
import multiprocessing
import warnings
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch

from vlfix._seams.trainers.columns import first_medium, is_a_stream
from vlfix._seams.trainers.unseen import ALONE, columns_of_media
from vlfix._seams.upstream import Trainer
from vlfix._verify.calls import media_in
from vlfix._verify.pairing import has_swapped_images

_ROWS = 4
_PATIENCE = 120


@dataclass(frozen=True)
class Collated:
    rows_with_media: float = 0
    """Their share among the rows that were read."""
    dropped: str = ""
    is_swapped: bool = False
    obstacle: str = ""


def _column_of_media(row: object) -> str | None:
    if not isinstance(row, Mapping):
        return None
    names = [name for name, cell in row.items() if "pixel_values" in name and cell is not None and len(cell)]
    names += [each.name for each in columns_of_media(row) if each.role == ALONE and each.kind != "audio"]
    return next(iter(names), None)


def _lacks_media(batch: object) -> bool:
    """Says whether this is a batch of tokens alone. Another kind may be encoded later, by the trainer."""
    if not isinstance(batch, Mapping) or not any(name.endswith("input_ids") for name in batch):
        return False
    rest = [value for name, value in batch.items() if not name.endswith(("ids", "mask", "labels"))]
    return not media_in(batch) and "inputs_embeds" not in batch and not any(map(first_medium, rest))


def _collate(stored: Any, loader: Any) -> Collated:
    numbers = sorted({part * len(stored) // _ROWS for part in range(_ROWS)})
    # Each row is read anew, since a collator may edit it.
    columns = {number: column for number in numbers if (column := _column_of_media(stored[number]))}
    alone = [loader.collate_fn([loader.dataset[number]]) for number in numbers]
    dropped = [
        f"The media in `{columns[number]}` of the dataset's row {number} are not in its batch."
        for number, batch in zip(numbers, alone, strict=True)
        if number in columns and _lacks_media(batch)
    ]
    is_swapped = False
    if with_media := [
        (n, one) for n, one in zip(numbers, alone, strict=True) if isinstance(one, Mapping) and media_in(one)
    ]:
        together = loader.collate_fn([loader.dataset[number] for number, _ in with_media])
        is_swapped = has_swapped_images([one for _, one in with_media], together)
    return Collated(len(columns) / len(numbers), next(iter(dropped), ""), is_swapped)


def collate_some_rows(trainer: Trainer) -> Collated:
    """Collates a few rows, alone and together, in a worker process, so that no state of the run's own code moves."""
    stored, loader = trainer.train_dataset, getattr(trainer.callback_handler, "train_dataloader", None)
    dataset: Any = getattr(loader, "dataset", None)
    if is_a_stream(dataset):
        return Collated(obstacle="a stream cannot be read ahead")
    if not isinstance(stored, Sized) or len(stored) != len(dataset):
        stored = dataset
    # A worker would share the file's position with this process.
    if any(isinstance(value, io.IOBase) for value in getattr(dataset, "__dict__", {}).values()):
        return Collated(obstacle="the dataset holds an open file")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            worker: Iterable[Collated] = torch.utils.data.DataLoader(
                [0],  # type: ignore[arg-type]
                collate_fn=lambda _: _collate(stored, loader),
                num_workers=1,
                timeout=_PATIENCE,
                multiprocessing_context=multiprocessing.get_context("fork"),
                generator=torch.Generator(),
            )
            (collated,) = worker
        return collated
    except Exception as error:
        return Collated(obstacle=f"the collator did not run in a worker process ({type(error).__name__})")
