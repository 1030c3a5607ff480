"""The records that a patch module is written in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._call import Call
from ._releases import Releases


@dataclass(frozen=True, kw_only=True)
class Fix:
    """What runs at a target: `before` edits the arguments, and `around` makes the call itself.

    Prefer `before` on a `forward`: it is off the stack while the model runs, so torch.compile sees the same frames.
    """

    before: Callable[[Call], None] | None = None
    around: Callable[[Call], Any] | None = None
    needs: tuple[str, ...] = ()
    """Parameters that the fix reads. A target without them has moved."""
    signature_of: str | None = None
    """A sibling whose parameters count instead, on releases where the target only passes `*args` on to it."""
    only_on: Mapping[str, str] | None = None
    """The releases that have this target, where they are fewer than the fault's."""


@dataclass(frozen=True)
class Wrap(Fix):
    """One function or method, named as `package.module:Class.method`."""

    target: str

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


@dataclass(frozen=True)
class EachClass(Fix):
    """A method of every model class, and of every layer class in a model's file, that `where` picks.

    It reaches the classes defined later too, wherever they live.
    """

    method: str
    where: Callable[[type], bool] = lambda _: True
    inherited: bool = False
    """Also wrap it on a class that only inherits the method."""

    module = "transformers.modeling_utils"

    @property
    def target(self) -> str:
        return f"{self.module}:PreTrainedModel"


@dataclass(frozen=True, kw_only=True)
class Fault:
    id: str
    effect: str
    """What it does to a run, in one sentence."""
    remedy: str
    """What the fix does, in one sentence."""
    affects: Mapping[str, str]
    """Package to releases. The fault is present when every package matches."""
    fixes: Sequence[Wrap | EachClass]
    probe: str
    """`module:function` under `vlfix.probes`."""
    errors: Sequence[str] = ()
    """Error texts that stock prints, for people to search for."""
    upstream: Sequence[str] = ()


def matches(ranges: Mapping[str, str], versions: Mapping[str, str | None]) -> bool:
    return all((version := versions.get(name)) and version in Releases(text) for name, text in ranges.items())
