"""All that vlfix keeps on a trainer."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from vlfix._engine.messages import announce
from vlfix._seams.upstream import Tensor, Trainer

if TYPE_CHECKING:
    from vlfix._seams.trainers.encoder import Encoder
    from vlfix._seams.trainers.tickets import Stub

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass
class RunState:
    has_image_column: bool = False
    """Unlike having an image, this is the same on every rank."""
    kinds_of_rows: frozenset[frozenset[str]] = frozenset()
    """Each combination of kinds of media that a row has had, on any rank."""
    encoder: "Encoder | None" = None
    rows_as_loaded: list[object] | None = None
    """A summary of the first batch, before any subclass has seen it."""
    cells_as_written: list[dict[str, object]] = field(default_factory=list)
    """For each row of the rollout, the cells that a fix has replaced. The rewards get them back."""
    latest_stubs: "dict[bool, list[Stub]]" = field(default_factory=dict)
    """Those of the latest batch, by whether the model was training."""

    to_undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """The hooks of this run."""
    is_in_train: bool = False
    resumed_from: object = None
    """As `train` was told."""
    what_moved: str = ""
    """Why this run lacks fixes that could matter to it."""
    given_dataset: Any = None
    """The training set that TRL's constructor was given, and the one that it made of that."""
    columns_read: set[str] = field(default_factory=set)
    """The columns of media that a reward has been seen to look into."""
    first_row: Any = None
    """That of a stream, which only the constructor may look at."""
    acted: Counter[str] = field(default_factory=Counter)
    """The calls in which each fix has acted for this trainer, since it was built or last finished a run."""
    acted_before_the_run: Counter[str] | None = None
    """The process's counts."""
    work_due: Counter[str] = field(default_factory=Counter)
    """The tokens and the images that this run would have computed without the speed-ups."""
    work_spared: Counter[str] = field(default_factory=Counter)

    # Each of these serves one fault, and says which.
    images_before_rewards: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # edited-images
    shares_images_with_rewards: bool | None = None  # edited-images
    options_change_images: bool = False  # image-options
    may_see_images: bool = False  # sampled-markers
    ended_without_eos: Tensor | None = None  # stop-tokens
    samples_under_autocast: bool = False  # tower-precision
    rewards: Tensor | None = None  # unscored-rewards
    has_trls_collator: bool = False  # offline-media
    early_collation: Any = None  # the same: where DPO before TRL 0.29 cannot encode the rows itself
    at_conversations_with_media: Callable[[], None] | None = None  # assistant-only, which offline-media calls
    step_size: tuple[Tensor, int] | None = None  # accumulation-weights
    counted: Tensor | None = None  # the same: the size of each micro-batch of that step
    counts_hold: Tensor | bool | None = None  # the same: whether the model has seen what was counted
    past_epochs: int = 0  # resume-order
    cache_reset_error: int | None = None  # vllm-stale-features
    tokens_sent_to_the_server: int = 0  # vllm-stale-features
    images_on_the_server: dict[int, tuple[int, int]] = field(default_factory=dict)  # the same: its step, and that count

    results: dict[tuple[Hashable, ...], Any] = field(default_factory=dict)
    """By function and arguments, for `once_per_trainer` and `is_first`."""

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of media that any rank has had in a prompt."""
        return frozenset[str]().union(*self.kinds_of_rows)

    def is_first(self, function: Callable[..., object], *details: Hashable) -> bool:
        """Says whether this function is asking for the first time, with these details."""
        is_first, self.results[(function, *details)] = (function, *details) not in self.results, None
        return is_first


def state_of(trainer: Trainer) -> RunState:
    return vars(trainer).get("_vlfix") or vars(trainer).setdefault("_vlfix", RunState())


def once_per_trainer(
    function: Callable[Concatenate[Trainer, _Arguments], _Result],
) -> Callable[Concatenate[Trainer, _Arguments], _Result]:
    """Caches a function's results on the trainer that is its first argument, so that they go when that does."""

    @functools.wraps(function)
    def cached(trainer: Trainer, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        results, key = state_of(trainer).results, (cached, *args, *kwargs.items())
        if key not in results:
            results[key] = function(trainer, *args, **kwargs)
        return results[key]

    return cached


@once_per_trainer
def announce_once(_: Trainer, text: str) -> None:
    announce(text)
