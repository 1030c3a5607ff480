"""Hooks on one trainer or one object, for a limited time. Its class, and every other instance, stay as they are."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from vlfix._seams.upstream import Trainer


@contextlib.contextmanager
def overridden(owner: object, **values: object) -> Iterator[None]:
    """Sets instance attributes for a while."""
    before = {name: value for name, value in vars(owner).items() if name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextlib.contextmanager
def looking_at(
    owner: object, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> Iterator[None]:
    """Shows a method's arguments to `before`, and its result and arguments to `after`. The owner may lack it."""
    if not callable(stock := getattr(owner, name, None)):
        yield
        return

    @functools.wraps(stock)
    def watched(*args: object, **kwargs: object) -> object:
        if before:
            before(*args, **kwargs)
        result = stock(*args, **kwargs)
        if after:
            after(result, *args, **kwargs)
        return result

    with overridden(owner, **{name: watched}):
        yield


@contextlib.contextmanager
def before_any_update(trainer: Trainer, end: Callable[[bool], None]) -> Iterator[None]:
    """Goes round a `training_step`, and calls `end` once: after it, or before it changes the weights.

    DeepSpeed changes them inside that method, and so may a subclass. `end` is told whether the subclass is about to.
    """
    engine, is_due = getattr(trainer, "deepspeed", None), [True]

    def end_once(is_updating: bool, *_: object, **__: object) -> None:
        try:
            if is_due and is_due.pop():
                end(is_updating)
        except Exception:
            if engine:  # ZeRO-3 cannot gather or save weights that a backward pass still holds
                engine.empty_partition_cache()
            raise

    with looking_at(engine or trainer.optimizer, "step", functools.partial(end_once, not engine)):
        yield
    end_once(False)


def arguments_of_a_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(("model", "inputs", "num_items_in_batch"), args, strict=False)) | kwargs


class Hooks:
    """Wraps some of a trainer's methods on the instance, until `remove` is called. Each hook gets the method first."""

    def __init__(self, trainer: Trainer, **hooks: Callable[..., object]) -> None:
        self._trainer, self._are_removed = trainer, False
        self._before = {name: vars(trainer)[name] for name in hooks if name in vars(trainer)}
        self._wrappers = {name: self._wrapper(name, hook) for name, hook in hooks.items() if hasattr(trainer, name)}
        vars(trainer).update(self._wrappers)

    def _wrapper(self, name: str, hook: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(getattr(self._trainer, name))
        def wrapper(*args: object, **kwargs: object) -> object:
            # The class is asked each time, since a library may patch it after the trainer is built.
            stock = self._before.get(name) or getattr(type(self._trainer), name).__get__(self._trainer)
            return stock(*args, **kwargs) if self._are_removed else hook(stock, *args, **kwargs)

        vars(wrapper)["_vlfix_hooks"] = self
        return wrapper

    def remove(self) -> None:
        # A wrapper that has been put over one since then stays, and ours beneath it does nothing.
        self._are_removed = True
        for name in [name for name, wrapper in self._wrappers.items() if vars(self._trainer).get(name) is wrapper]:
            del vars(self._trainer)[name]
            vars(self._trainer).update({name: self._before[name]} if name in self._before else {})
            if (beneath := getattr(self._before.get(name), "_vlfix_hooks", None)) and beneath._are_removed:
                beneath.remove()
