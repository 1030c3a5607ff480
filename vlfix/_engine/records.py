"""The records that a patch module is written in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vlfix._engine.call import Call

Kind = Literal["wrong", "crash", "waste", "guard", "speed-up"]
PHASES = ("check", "prepare", "split", "around", "replace", "after")
DECLINED: Any = object()
"""What `split` or `replace` returns to leave a call to the next in line."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Fix:
    """What runs at a target. The phases run in the order in which they stand here, whatever else is bound there."""

    check: Callable[[Call], None] | None = None
    """Sees the caller's own arguments, and may refuse them."""
    prepare: Callable[[Call], None] | None = None
    """Edits the arguments. It is off the stack while the target runs, so torch.compile sees the same frames."""
    split: Callable[[Call], Any] | None = None
    """Runs the call in pieces. The first to answer wins, and the later phases see each piece."""
    around: Callable[[Call], Any] | None = None
    """Must call `call.run()`."""
    replace: Callable[[Call], Any] | None = None
    """Answers in the target's place. The first to answer wins."""
    after: Callable[[Call, Any], Any] | None = None
    """Gets the result, and returns it or another."""
    place: int = 0
    """Its turn within a phase, from `vlfix._seams.places`. A fix that shares a target and a phase needs one."""
    needs: tuple[str, ...] = ()
    """Parameters that the fix reads. A target without them has moved."""
    only_on: Mapping[str, str] = field(default_factory=dict)
    """The releases that have this target, where they are fewer than the fault's."""

    def targets(self) -> "Sequence[Wrap | EachClass]":
        """Returns what to bind. A seam's own kind of fix may stand for several."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Wrap(Fix):
    """One function or method, named as `package.module:Class.method`."""

    target: str
    signature_of: str | None = None
    """A sibling whose parameters count instead, on releases where the target only passes `*args` on to it."""
    trainer: str | None = None
    """The trainer that it serves. If its target has moved, the fault stays patched for the others."""
    feature: str | None = None
    """What a run must use to reach the target, such as "tools". If it has moved, other runs lose nothing."""
    attributes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Those of the instance that the fix reads, each with the releases whose class must set it.

    `method:name` is a name that the fix looks for in that method's code.
    """

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def targets(self) -> "Sequence[Wrap]":
        return [self]


@dataclass(frozen=True, eq=False)
class EachClass(Fix):
    """A method of every model class, and of every layer class in a model's file, that `where` picks.

    It reaches the classes defined later too, wherever they live.
    """

    method: str
    where: Callable[[type], bool] = lambda _: True
    expects: Mapping[str, str] = field(default_factory=dict)
    """Built-in classes that it must pick, as `family.Class`, each with the transformers releases where it must."""
    inherited: bool = False
    """Also wrap it on a class that only inherits the method."""
    target: str = "transformers.modeling_utils:PreTrainedModel"
    """The base class."""
    trainer: str | None = None
    signature_of = feature = None

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def targets(self) -> "Sequence[EachClass]":
        return [self]


@dataclass(frozen=True)
class ErrorPattern:
    """An error text that other causes print too, with what tells this cause from them."""

    text: str
    """`...` stands for any words."""
    inside: Sequence[str] = ()
    """Parts of `file.py:function`. A traceback that has none of them rules this cause out."""
    near: Sequence[str] = ()
    """Parts of `file.py:function` that make this cause likelier."""
    outside: Sequence[str] = ()
    """Parts of `file.py:function`. A traceback that has one of them rules this cause out."""
    needs_a_traceback: bool = False
    """The text alone is too common to be even a hint."""
    sizes: Callable[..., bool] | None = None
    """Gets the numbers of the message, and says whether they fit this cause."""
    unless: Callable[[int, int], bool] | None = None
    """Gets the two numbers that follow the text on its line, if any do, and says whether they rule this cause out."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class Fault:
    id: str
    kind: Kind
    trigger: str
    """What a user does to meet it, in their words."""
    setting: str = ""
    """The trigger in a few words, unless `feature` says it. It is empty where any ordinary GRPO run meets it."""
    setting_for: Callable[[Any], str] | None = None
    """Gets a `Subject` that it harms, and returns the `setting`, where that differs between models."""
    effect: str
    """What it does to a run, in one sentence that stands alone."""
    remedy: str
    """What the fix does, in one sentence."""
    affects: Mapping[str, str]
    """Package to releases. The fixes are bound when every package matches; the matrix says who is harmed."""
    fixes: Sequence[Fix]
    requires: Sequence[str] = ()
    """Faults that its probe meets on the way, and that must be patched for it to pass."""
    trainers: Sequence[str] = ()
    """Those that it serves, where they are fewer than have its steps."""
    feature: str | None = None
    """What a run must use to meet it, such as "vLLM"."""
    reorders_rows: bool = False
    """Only a release that has been read can be known to allow that, so it stays off on newer ones."""
    follows_copies: bool = True
    """Its fixes on the rollout method also serve a subclass's copy of that. Forks often change how rewards count."""
    harms: Callable[[Any], object] | None = None
    """Whether it can harm a `Subject`. By default any, or, where all its fixes are `EachClass`, those they pick."""
    evidence: Callable[[Any, Sequence[Any]], object] | None = None
    """For a silent fault that `verify` cannot see: whether this optimizer step shows it, should its fix be lost.

    It gets the trainer, and the inputs and the `num_items_in_batch` of each micro-batch. Every rank calls it.
    """
    catch_up: Callable[[Any, Any], None] | None = None
    """Fixes a module that was built before `apply()`, and leaves others alone. It also gets the trainer, or None."""
    stock_runs: Sequence[Mapping[str, str]] = ({},)
    """Ranges in which a stock GRPO run with ordinary settings can meet it. By default, all of `affects`."""
    errors: Sequence[str | ErrorPattern] = ()
    """Error texts that stock prints, for people and `vlfix explain` to search for. Sizes and dtypes may differ."""
    upstream: Sequence[str] = ()


def bookkeeping(name: str, *fixes: Fix, affects: Mapping[str, str] | None = None) -> Fault:
    """Gives vlfix's own hooks the shape of a fault's record, so that they are bound and undone like one."""
    affects = affects or {"transformers": ">=4.45"}
    return Fault(id=name, kind="guard", trigger="", effect="", remedy="", affects=affects, fixes=fixes)
