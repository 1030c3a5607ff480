"""One call to a wrapped function, with its arguments reachable by name however they were passed."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Parameters:
    """A signature, read once when the fix is bound."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.names = tuple(parameter.name for parameter in parameters)
        self.index = {p.name: index for index, p in enumerate(parameters) if p.kind in _POSITIONAL}
        self.takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


class Call:
    def __init__(
        self,
        original: Callable[..., Any],
        parameters: Parameters,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inward: "tuple[Callable[[Call], Any], ...]" = (),
        seam: Any = None,
    ) -> None:
        self.original = original
        self.parameters = parameters
        self.args = list(args)
        self.kwargs = dict(kwargs)
        self.inward = inward
        """The steps that still lie between here and the original."""
        self.seam = seam

    @property
    def instance(self) -> Any:
        """The `self` of a method."""
        return self.args[0] if self.args else self.kwargs["self"]

    def accepts(self, name: str) -> bool:
        return name in self.parameters.names

    def get(self, name: str) -> Any:
        """Returns the argument, or None when the caller left it out."""
        if name in self.kwargs:
            return self.kwargs[name]
        position = self.parameters.index.get(name, -1)
        return self.args[position] if 0 <= position < len(self.args) else None

    def set(self, name: str, value: Any) -> None:
        position = self.parameters.index.get(name, -1)
        if name not in self.kwargs and 0 <= position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.parameters.names, self.args, strict=False)) | self.kwargs

    def through(self, inward: "tuple[Callable[[Call], Any], ...]") -> "Call":
        return Call(self.original, self.parameters, self.args, self.kwargs, inward, self.seam)

    def copy(self) -> "Call":
        return self.through(self.inward)

    def run(self) -> Any:
        if self.inward:
            return self.inward[0](self.through(self.inward[1:]))
        return self.original(*self.args, **self.kwargs)
