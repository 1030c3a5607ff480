"""Takes one row along the trainer's own way to its model, and stops there. It edits the trainer, in a worker only."""

import contextlib
import copy
import functools
import io
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from vlfix._seams.models import submodules
from vlfix._seams.trainers.columns import is_a_stream
from vlfix._seams.trainers.specs import GRPO, find_spec
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer


class _Reached(BaseException):
    """The model was called. No `except Exception` on the way may catch this."""


def rollout_method(trainer: Trainer) -> str | None:
    """Returns the name of the method that takes rows and samples from them."""
    spec = find_spec(trainer) or GRPO  # TRL's experimental trainers use that one's name
    name = spec.method("rollout") or spec.method("pairs")
    return name if name and hasattr(trainer, name) else None


def _stand_alone(trainer: Trainer) -> None:
    """A forked process may use neither its parent's GPU nor its parent's process group."""
    import accelerate

    alone = {"distributed_type": accelerate.DistributedType.NO, "num_processes": 1, "device": torch.device("cpu")}
    for state in (accelerate.PartialState, accelerate.state.AcceleratorState):
        state._shared_state.update(alone, process_index=0, local_process_index=0)
    trainer.is_deepspeed_enabled = trainer.is_fsdp_enabled = False
    trainer._prepare_input = lambda inputs: inputs
    if backend := vars(trainer).get("_dist"):  # newer TRL notes the sharding there too
        vars(backend).update(zero_stage=0, fsdp_version=None)


def _sample_with_generate(trainer: Trainer) -> None:
    """Servers and environments are outside the process, so a call of them could not be taken back."""
    from transformers import GenerationConfig

    attributes = vars(trainer)
    off = {"use_vllm", "use_transformers_paged", "use_transformers_continuous_batching"}
    off |= {"rollout_func", "environment_factories", "environments"}
    attributes.update(dict.fromkeys(attributes.keys() & off))
    attributes["generation_config"] = attributes.get("generation_config") or GenerationConfig()
    attributes.setdefault("generation_kwargs", {})
    state_of(trainer).rows_as_loaded = []  # or the first row would get the errors of those that are read ahead


def _stop_at(model: Any) -> None:
    def stop(*args: Any, **inputs: Any) -> NoReturn:
        raise _Reached({"input_ids": args[0]} | inputs if args else inputs)

    for part in [part for part in submodules(model) if hasattr(part, "generate")]:
        vars(part)["generate"] = stop
    model.register_forward_pre_hook(lambda _, args, inputs: stop(*args, **inputs), with_kwargs=True, prepend=True)


class Feed:
    def __init__(self, trainer: Any) -> None:
        _stand_alone(trainer)
        self._trainer, self._rollout = trainer, rollout_method(trainer)
        loader = trainer.get_train_dataloader()
        self.collator = loader.collate_fn
        # TRL's loader repeats a stream's rows for their groups.
        self._dataset = trainer.train_dataset if is_a_stream(trainer.train_dataset) else loader.dataset
        if self._rollout:
            _sample_with_generate(trainer)
            _stop_at(trainer.model.train())

    def rows(self, numbers: Sequence[int]) -> Iterator[tuple[int, Callable[[], Any]]]:
        """Yields each row's number, with a function that reads it or raises."""
        if not is_a_stream(self._dataset):
            yield from ((number, functools.partial(operator.getitem, self._dataset, number)) for number in numbers)
            return
        stream, decode = self._dataset, copy.deepcopy
        # An error inside a stream ends it, so its files are opened here.
        if getattr(stream, "features", None) and hasattr(stream, "decode") and not getattr(stream, "_formatting", None):
            stream, decode = stream.decode(False), stream.features.decode_example
        rows = iter(stream)
        for number in range(numbers[-1] + 1 if numbers else 0):
            try:
                row = next(rows)
            except StopIteration:
                return
            except Exception as error:
                yield number, functools.partial(_fail_for_good, error)
                return
            if number in numbers:
                yield number, functools.partial(decode, row)

    def inputs(self, row: Any) -> Mapping[str, Any]:
        """Returns the collator's batch of this one row, or what the trainer gives `generate` for it."""
        batch = self.collator([row])
        if self._rollout:
            model = [self._trainer.model] if self._rollout == "training_step" else []
            try:
                getattr(self._trainer, self._rollout)(*model, batch)
            except _Reached as reached:
                batch = reached.args[0]
        return batch if isinstance(batch, Mapping) else {}


class StreamEnded(Exception):
    pass


def _fail_for_good(error: Exception) -> NoReturn:
    raise StreamEnded(f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def keeping_places_in_files(dataset: object) -> Iterator[bool]:
    """A worker shares each open file's position with this process. Yields whether the dataset holds any."""
    places = {}
    for file in [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, io.IOBase)]:
        with contextlib.suppress(OSError, ValueError):
            places[file.fileno()] = os.lseek(file.fileno(), 0, os.SEEK_CUR)
    try:
        yield bool(places)
    finally:
        for descriptor, place in places.items():
            os.lseek(descriptor, place, os.SEEK_SET)
