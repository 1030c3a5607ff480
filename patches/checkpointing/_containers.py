"""Carries the tensors in a layer's tuples and dicts through reentrant checkpointing, which sees only bare ones."""

import copy
import functools
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vlfix._seams.checkpointing import is_tracked
from vlfix._seams.models import Tensor


def _is_dict(value: Any) -> bool:
    return type(value) is dict or isinstance(value, UserDict)


def _mapped(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of the containers, whose tensors have gone through `convert`."""
    import torch

    if _is_dict(value):
        twin = copy.copy(value)
        twin.update({key: _mapped(item, convert) for key, item in value.items()})
        return twin
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, convert) for item in value)
    return convert(value) if torch.is_tensor(value) else value


def _tensors_in(value: Any) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}
    _mapped(value, lambda tensor: found.setdefault(id(tensor), tensor))
    return found


def needs_carrying(value: Any) -> bool:
    """A dict may be written to, even if it is empty now."""
    if _is_dict(value):
        return True
    return type(value) in (list, tuple) and any(is_tracked(t) and not t.is_leaf for t in _tensors_in(value).values())


def with_containers_flattened(
    function: Any, keeps_rng: bool, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], Callable[[Any], Any]]:
    """The checkpoint's new arguments, and a function that turns its result back into the layer's."""
    import torch

    bare = functools.partial(function.func, *function.args) if keywords else function
    given = [*args, *keywords.values()]
    as_found, inputs = _mapped(given, lambda tensor: tensor), _tensors_in(given)
    dicts = [place for place, value in enumerate(given) if _is_dict(value)]
    first: list[tuple[list[int], bool]] = []

    def run(*stand_ins: Tensor) -> Any:
        by_id = dict(zip(inputs, stand_ins, strict=True))
        own = _mapped(as_found, lambda tensor: by_id[id(tensor)]) if first else given
        earlier = _tensors_in(own)
        output = bare(*own[: len(args)], **dict(zip(keywords, own[len(args) :], strict=True)))
        written = _tensors_in([own[place] for place in dicts])
        written = {key: value for key, value in written.items() if key not in earlier and value.is_floating_point()}
        written = written if torch.is_tensor(output) or type(output) is tuple else {}
        first.append((list(written), torch.is_tensor(output)))
        return (*((output,) if torch.is_tensor(output) else output), *written.values()) if written else output

    def unpack(output: Any) -> Any:
        keys, is_bare = first[0]
        if not keys:
            return output
        tracked = dict(zip(keys, output[-len(keys) :], strict=True))
        for place in dicts:
            given[place].update(_mapped(given[place], lambda tensor: tracked.get(id(tensor), tensor)))
        return output[0] if is_bare else output[: -len(keys)]

    return [run, keeps_rng, *inputs.values()], unpack
