"""Learns which columns of media a run's rows have, without reading any row that would run the user's code."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vlfix._seams.trainers.columns import KIND_IN, first_medium, is_stored, kind_by_name, telling_rows
from vlfix._seams.trainers.rows import CONVERSATIONS, Row
from vlfix._seams.trainers.state import state_of
from vlfix._seams.trainers.unseen import ALONE, PLACE, Column, columns_of_media
from vlfix._seams.upstream import Trainer

_ROWS_OF_NAMES = 1000


class _Onlooker:
    """Stands before a loader's `collate_fn`, and reports each column of media once, with the number of its batch."""

    def __init__(self, collate: Callable[[Any], Any], report: Callable[[Any], None]) -> None:
        self.__wrapped__, self._report = collate, report
        self._batches, self._reported = 0, set[Column]()

    def __call__(self, rows: Any) -> Any:
        from torch.utils.data import get_worker_info

        worker = get_worker_info()  # the workers make the batches in turn
        number = self._batches * worker.num_workers + worker.id if worker else self._batches
        self._batches += 1
        with contextlib.suppress(Exception):  # a row may hold anything, and is the collator's to judge
            self._look_at([row for row in rows if isinstance(row, Mapping)] if type(rows) is list else [], number)
        return self.__wrapped__(rows)

    def _look_at(self, rows: list[Row], number: int) -> None:
        settled = {column.name for column in self._reported if column.role == ALONE}
        found = {column for row in rows for column in columns_of_media(row, settled)} - self._reported
        self._reported |= found
        for each in [*found, *(names_of_files(rows) if number == 0 else ())]:
            self._report((each, number))


def names_of_files(rows: list[Row]) -> list[str]:
    """Returns the columns in which every row has an address, or the name of a missing file of media."""

    def is_a_name(cell: Any) -> bool:
        cell = cell[0] if isinstance(cell, list) and cell else cell
        is_an_address = isinstance(cell, str) and cell.startswith(("http://", "https://", "s3://", "gs://"))
        return (is_an_address or bool(kind_by_name(cell))) and not first_medium(cell)

    names = [name for name in rows[0] if name not in (*KIND_IN, *CONVERSATIONS)] if rows else []
    return [name for name in names if all(is_a_name(row.get(name)) for row in rows)]


def _without_trls_transform(dataset: Any) -> Any:
    """SFT on TRL 0.2x leaves a transform on the dataset that it has tokenized. It only drops empty keys."""
    options = dataset.format["format_kwargs"] if type(dataset).__name__ == "Dataset" else {}
    is_trls = getattr(options.get("transform"), "__module__", "").startswith("trl.")
    return dataset.with_format(None) if is_trls else dataset


class RowsOfARun:
    def __init__(self, trainer: Trainer) -> None:
        # transformers 4.49 hands it to the state in place of the callbacks.
        loader = vars(trainer.state).get("train_dataloader", vars(trainer.callback_handler).get("train_dataloader"))
        self._loader: Any = getattr(loader, "base_dataloader", loader)  # beneath accelerate's
        state = state_of(trainer)
        given, prepared = state.given_dataset or (None, None)
        self._dataset: Any = given if prepared is trainer.train_dataset else trainer.train_dataset
        self._first_row = state.first_row if prepared is trainer.train_dataset else None
        self._reports: list[tuple[Column | str, int]] = []
        self._from_the_workers: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if (collate := getattr(self._loader, "collate_fn", None)) is None:
            yield
            return
        report: Callable[[Any], None] = self._reports.append
        if getattr(self._loader, "num_workers", 0):
            self._from_the_workers, sender = multiprocessing.Pipe(duplex=False)
            report = sender.send
        self._loader.collate_fn = _Onlooker(collate, report)
        try:
            yield
        finally:
            self._loader.collate_fn = collate

    def collated(self) -> dict[Column, int]:
        """Returns each column that has been in a batch's rows, with the number of the first such batch."""
        while self._from_the_workers and self._from_the_workers.poll():
            self._reports.append(self._from_the_workers.recv())
        by_number = sorted(self._reports, key=lambda report: -report[1])
        return {column: number for column, number in by_number if isinstance(column, Column)}

    def removed(self, has_seen_media: bool) -> list[Column]:
        """Returns the columns of media that were removed before any row reached the collator."""
        read = _without_trls_transform(getattr(self._loader, "dataset", None))
        kept = getattr(read, "column_names", None) or () if is_stored(read) else ()
        if not kept and self._first_row is None:
            return []
        # Where the loader's rows have media of their own, or their pixels, this step may just have had none.
        has_media = has_seen_media or any("pixel" in name or name.endswith("_features") for name in kept)
        has_media = has_media or (read is not self._dataset and any(telling_rows(read)))
        names = set(getattr(self._dataset, "column_names", None) or ())
        names = names - {*kept, *CONVERSATIONS} if has_media else names
        rows = [*telling_rows(self._dataset, names if read is not self._dataset else ())]
        rows += [self._first_row] if self._first_row is not None and not has_media else []
        found = [column for row in rows for column in columns_of_media(row) if column.role != PLACE]
        return [column for column in found if not has_media or (column.role != ALONE and column.name in names)]

    def columns_of_names(self) -> list[str]:
        """Returns the columns that may stand for media which cannot be seen from here."""
        if not is_stored(dataset := self._dataset):
            return [name for name, _ in self._reports if isinstance(name, str)]
        texts = [name for name, feature in dataset.features.items() if "'string'" in repr(feature)]
        candidates = (
            names_of_files(dataset.with_format(None).select_columns(texts).select([0]).to_list()) if texts else []
        )
        if not candidates:
            return []
        first = dataset.with_format(None).select_columns(candidates).select(range(min(len(dataset), _ROWS_OF_NAMES)))
        return names_of_files(first.to_list())
