"""Shows a listener every subclass of a base, and the layer classes beside each model, now and as they are defined.

Subclassing is the one step that built-in, third-party and `trust_remote_code` models all take.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any


def descendants(base: type) -> Iterator[type]:
    yield base
    child: type
    for child in type.__subclasses__(base):
        yield from descendants(child)


class ClassWatcher:
    def __init__(self, base: type, listener: Callable[[type, type], None]) -> None:
        self._base, self._listener = base, listener
        self._layer_base = next((cls for cls in base.__mro__ if cls.__module__ == "torch.nn.modules.module"), None)
        self._seen: weakref.WeakSet[type] = weakref.WeakSet()
        self._previous = vars(base).get("__init_subclass__")
        self._active = True

        def __init_subclass__(cls: Any, /, **options: object) -> None:
            if self._previous is None:
                super(base, cls).__init_subclass__(**options)  # type: ignore[arg-type]
            else:
                self._previous.__get__(None, cls)(**options)
            if self._active:
                self._visit(cls)

        self._hook: Any = classmethod(__init_subclass__)
        base.__init_subclass__ = self._hook  # type: ignore[method-assign, assignment]

    def replay(self) -> None:
        """Shows the listener every class that exists."""
        self._seen.clear()
        for model_class in list(descendants(self._base)):
            self._visit(model_class)

    def look_again_at(self, model_class: type) -> None:
        """Shows the listener the layers of other packages that are now in this model's file."""
        package = model_class.__module__.partition(".")[0]
        self._seen -= [
            layer for layer in self._layers_beside(model_class) if layer.__module__.partition(".")[0] != package
        ]
        self._visit(model_class)

    def _layers_beside(self, model_class: type) -> list[type]:
        neighbours = list(getattr(sys.modules.get(model_class.__module__), "__dict__", {}).values())
        return [value for value in neighbours if issubclass(type(value), type) and self._layer_base in value.__mro__]

    def _visit(self, model_class: type) -> None:
        for found in (model_class, *self._layers_beside(model_class)):
            for ancestor in found.__mro__[:-1]:
                if ancestor not in self._seen and not ancestor.__module__.startswith("torch."):
                    self._seen.add(ancestor)
                    self._listener(self._base, ancestor)

    def close(self) -> None:
        self._active = False
        if vars(self._base).get("__init_subclass__") is not self._hook:
            return
        if self._previous is None:
            del self._base.__init_subclass__
        else:
            self._base.__init_subclass__ = self._previous  # type: ignore[method-assign]
