"""`preview` and `scan`: a trainer's rows as its model will get them, before the run starts."""

import operator
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vlfix._engine import selection
from vlfix._engine.messages import is_first_rank
from vlfix._preview import workers
from vlfix._preview.findings import ShownRow
from vlfix._preview.page import Preview
from vlfix._preview.tally import Scan
from vlfix._seams.trainers.columns import is_a_stream
from vlfix._seams.upstream import Trainer
from vlfix._verify import is_a_trainer

_MOST_PROCESSES = 8
_DIED = "reading it ended the process, as a decoder's crash or a lack of memory does"


def _dataset_of(trainer: Any, function: str) -> Any:
    if not is_a_trainer(trainer):
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(f"vlfix.{function} takes an instance of any transformers.Trainer. It got {given}.")
    if trainer.train_dataset is None:
        raise ValueError(f"vlfix.{function} reads the trainer's train_dataset, and this trainer has none.")
    return trainer.train_dataset


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"`{name}` takes a whole number from 1, not {value!r}.")
    return operator.index(value)


def _out_of_sight(trainer: Trainer) -> list[str]:
    from vlfix._preview.feeding import rollout_method
    from vlfix._seams.trainers.parts import has_environments

    lacks = {
        "The completions, which the run samples and trains on, and what tools add to them.": rollout_method(trainer),
        "What an environment adds to a prompt, and its tools.": has_environments(trainer),
        "What `rollout_func` makes of a prompt.": getattr(trainer, "rollout_func", None),
        "vLLM's own encoding of the prompts.": getattr(trainer, "use_vllm", False),
        "vlfix's fixes: none is applied, so these are stock's rows.": not any(
            fault.effect for fault in selection.patched_faults()
        ),
    }
    return [what for what, holds in lacks.items() if holds]


def _read(trainer: Trainer, numbers: Sequence[int], processes: int, in_detail: bool) -> Iterator[ShownRow]:
    from vlfix._preview.feeding import keeping_places_in_files
    from vlfix._preview.reading import Reader

    def job(first: int, stride: int) -> Iterator[ShownRow]:
        return Reader(trainer, in_detail).rows(numbers[first::stride])

    def if_it_dies(place: int) -> ShownRow:
        if place >= len(numbers):
            raise RuntimeError("vlfix: the process that sets up the trainer's data loader has crashed.")
        return ShownRow(numbers[place], problem=_DIED, unseen=["The rest of the stream."] * is_streamed)

    is_streamed = is_a_stream(trainer.train_dataset)
    with keeping_places_in_files(trainer.train_dataset) as has_an_open_file:
        # Several processes would each have to fetch a whole stream, to know its rows' numbers.
        processes = 1 if is_streamed or has_an_open_file else max(min(processes, len(numbers)), 1)
        yield from workers.in_order(job, processes, if_it_dies, resumes=not is_streamed)


def preview(trainer: Any, rows: int | Iterable[int] = 4) -> Preview:
    """Shows the first `rows` rows of the training set, or those with these numbers, as the model will get them.

    It prints them, or in a notebook leaves that to the object that it returns. The model is never called.
    """
    dataset = _dataset_of(trainer, "preview")
    size = sys.maxsize if is_a_stream(dataset) else len(dataset)
    if isinstance(rows, Iterable) and not isinstance(rows, str):
        numbers: Sequence[int] = sorted(set(map(operator.index, rows)))
        if outside := [number for number in numbers if not 0 <= number < size]:
            raise ValueError(f"The training set has no row {outside[0]}. Its rows are numbered from 0.")
    else:
        numbers = range(min(_positive("rows", rows), size))
    found = list(_read(trainer, numbers, 1, in_detail=True))
    shown = Preview(found, [*_out_of_sight(trainer), *dict.fromkeys(what for row in found for what in row.unseen)])
    if is_first_rank() and "ipykernel" not in sys.modules:
        print(shown, flush=True)
    return shown


def scan(trainer: Any, limit: int | None = None, processes: int | None = None) -> Scan:
    """Reads every row of the training set, or the first `limit`, and prints the problems and the sizes that it finds.

    A stream needs a limit. The model is never called.
    """
    dataset = _dataset_of(trainer, "scan")
    from tqdm.auto import tqdm

    if limit is None and is_a_stream(dataset):
        raise ValueError("The training set is a stream, which may never end. Call vlfix.scan(trainer, limit=10_000).")
    size = sys.maxsize if is_a_stream(dataset) else len(dataset)
    numbers = range(size if limit is None else min(size, _positive("limit", limit)))
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES) if processes is None else _positive("processes", processes)
    found, rows = Scan(unseen=_out_of_sight(trainer)), _read(trainer, numbers, processes, in_detail=False)
    for row in tqdm(rows, "vlfix: scanning", len(numbers), leave=False, unit="row", disable=not is_first_rank()):
        found.add(row)
    found.unseen += [f"Any rows after the first {found.rows:,}."] * (found.rows == len(numbers) < size)
    found.unseen += ["The evaluation set."] * (trainer.eval_dataset is not None)
    if is_first_rank():
        print(found, flush=True)
    return found
