"""Finds the columns that the user's own code reads, and that therefore need not reach the model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

from vlfix._engine.wrappers import strings_in
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.upstream import Trainer


@once_per_trainer
def named_by_a_subclass(trainer: Trainer) -> set[str]:
    """A copy of TRL's own code names the columns that are meant for the model, so those do not count."""
    classes = [cls for cls in type(trainer).__mro__ if cls.__module__.partition(".")[0] not in ("trl", "transformers")]
    methods = [method for cls in classes for name, method in vars(cls).items() if not name.startswith("__")]
    return {name for method in methods if inspect.isfunction(method) for name in strings_in(method)} - {
        *("image", "images", "prompt", "messages", "completion", "chosen", "rejected")
    }


def _reward_functions(trainer: Trainer) -> list[Any]:
    functions = vars(trainer).get("reward_funcs")
    return functions if isinstance(functions, list) else []


def taken_by_the_rewards(trainer: Trainer) -> set[str]:
    """Returns the parameters of the reward functions."""
    found: set[str] = set()
    for function in _reward_functions(trainer):
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            found |= inspect.signature(function).parameters.keys()
    return found


def columns_in_other_use(trainer: Trainer) -> set[str]:
    return taken_by_the_rewards(trainer) | state_of(trainer).columns_read | named_by_a_subclass(trainer)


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


@functools.cache
def _proxies() -> tuple[Any, Any]:
    """Returns the classes that stand for a reward, plain and async. A subclass may look at its type and attributes."""
    import wrapt

    class Watched(wrapt.ObjectProxy):  # type: ignore[type-arg]
        _self_watched: Any = None

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.__wrapped__(*args, **self._self_watched(kwargs))

    class Awaited(Watched):
        async def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return await Watched.__call__(self, *args, **kwargs)

    return Watched, Awaited


@contextlib.contextmanager
def noting_reads(trainer: Trainer, columns: Callable[[], Collection[str]]) -> Iterator[None]:
    """Notes which columns a reward looks into. `columns` is asked, as each reward is called, which are in doubt."""
    functions, read = _reward_functions(trainer), state_of(trainer).columns_read

    def watched(kwargs: dict[str, Any]) -> dict[str, Any]:
        for name in [name for name in columns() if type(kwargs.get(name)) is list]:
            kwargs[name] = _WatchedColumn(kwargs[name])
            kwargs[name].note = functools.partial(read.add, name)
        return kwargs

    for place, function in enumerate(functions):
        if callable(function) and not hasattr(function, "parameters"):  # a reward model gets no columns
            is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
            functions[place] = _proxies()[is_async](function)
            functions[place]._self_watched = watched
    try:
        yield
    finally:
        functions[:] = [each.__wrapped__ if type(each) in _proxies() else each for each in functions]
