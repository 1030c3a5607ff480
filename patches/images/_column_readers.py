"""Finds the columns that the user's own code reads, and that therefore need not reach the model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

from vlfix._seams.trainers.columns import names_in
from vlfix._seams.trainers.parts import bound_class_of
from vlfix._seams.upstream import Trainer


def named_by_a_subclass(trainer: Trainer) -> set[str]:
    subclasses = [cls for cls in type(trainer).__mro__ if cls not in bound_class_of(trainer).__mro__]
    methods = [method for cls in subclasses for name, method in vars(cls).items() if not name.startswith("__")]
    return {name for method in methods if inspect.isfunction(method) for name in names_in(method)}


class _WatchedColumn(list[Any]):
    note: Callable[[], None]

    def __iter__(self) -> Iterator[Any]:
        self.note()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.note()
        return super().__getitem__(index)

    def __len__(self) -> int:
        self.note()
        return super().__len__()

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


def _watching(function: Any, columns: Collection[str], read: set[str]) -> Any:
    def watched(kwargs: dict[str, Any]) -> dict[str, Any]:
        for name in kwargs.keys() & columns:
            kwargs[name] = _WatchedColumn(kwargs[name])
            kwargs[name].note = functools.partial(read.add, name)
        return kwargs

    def at_once(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **watched(kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **watched(kwargs))

    if hasattr(function, "parameters"):  # a reward model, which gets no columns
        return function
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return functools.wraps(function)(awaited if is_async else at_once)


@contextlib.contextmanager
def noting_reads(trainer: Trainer, columns: Collection[str], read: set[str]) -> Iterator[None]:
    """Adds to `read` each of these columns that a reward function looks into."""
    functions = trainer.reward_funcs
    trainer.reward_funcs = [_watching(function, columns, read) for function in functions]
    try:
        yield
    finally:
        trainer.reward_funcs = functions
