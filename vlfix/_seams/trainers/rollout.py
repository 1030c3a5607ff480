"""The calls that a trainer makes to its processor and its policy during a rollout.

The fixes sit on those objects' classes, and act only on the rollout in this thread's `context`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fix, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import submodules
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.rows import has_image_column, rows_of
from vlfix._seams.trainers.samples import Sample
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Module, Trainer

if TYPE_CHECKING:
    from vlfix._seams.trainers.chosen_rows import GivenRow
    from vlfix._seams.trainers.image_log import ImageLog
    from vlfix._seams.trainers.tickets import Stub


@dataclass
class Rollout:
    trainer: Trainer
    rows: Sequence[Mapping[str, Any]]
    samples: list[Sample] = field(default_factory=list)
    """It needs `planning.PLAN`, as `is_sampled` does."""
    kinds: frozenset[str] = frozenset()
    """The kinds of media that any rank has in this rollout."""
    is_sampled: bool = False
    takes_media_route: bool = False
    is_carried: Callable[[Mapping[str, Any]], bool] | None = None
    """Set where only the processor's output for these very rows can tell whether TRL's route will carry it."""
    has_tickets_for_the_loss: bool = False
    """The trainer has asked its processor for the loss's inputs, and was given tickets."""
    has_images_for_the_loss: bool = False
    """From TRL 1.21: the trainer itself has found images to give its scoring method."""
    is_calling_tools: bool = False
    """From TRL 1.21: the tool loop is running, so a turn may have only some of the rows."""
    rows_in_an_override: "Sequence[GivenRow]" = ()
    """From TRL 1.21: the rows that a subclass's sampling method was given, for as long as it runs."""
    turn_parameters: Sequence[str] = ()
    """Those of the trainer's method for one turn, once it has been called."""
    agrees_on_turns: bool = False
    """The tool loop is running on ranks that must take each turn together."""
    is_waiting: bool = False
    """This rank has no turn left, and only joins those of the others."""
    needs_route_for_tools: bool = False
    """TRL's route will do only for as long as no tool returns an image."""
    first_turn: list[tuple[list[int], int]] = field(default_factory=list)
    """Each prompt's ids, and its number of images."""
    encoded_rows: int = 0
    blank_rows: dict[Module, tuple[int, int]] = field(default_factory=dict)
    """While `generate` runs with some: how many rows are real, and the columns of padding that they gained."""
    samples_by_ids: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Sample]] = field(default_factory=dict)
    """The sample behind each prompt and completion that has been sampled."""
    stubs: "dict[Sample, Stub]" = field(default_factory=dict)
    image_log: "ImageLog | None" = None
    stop_tokens: Sequence[int] = ()
    """Those at which `generate` may end a row, for as long as a fix is there to end its completion too."""
    sampled_rows: list[list[int]] | None = None
    """While the trainer's sampling method runs: the new tokens of each row that `generate` has returned."""


def outside_the_rollout() -> contextlib.AbstractContextManager[None]:
    return context.having(rollout=None)


def _enter(call: Call) -> object:
    rows = call.get("inputs")
    if isinstance(rows, Mapping):
        rows = rows_of({name: cells for name, cells in rows.items() if name != "images"})  # online DPO ignores it
    state_of(call.instance).has_image_column = any(map(has_image_column, rows))
    with context.having(rollout=Rollout(call.instance, rows)):
        return call.run()


def _leave(call: Call) -> object:
    with context.having(rollout=None, sharing=None):
        return call.run()


_WAYS_TO_SAMPLE = ("use_vllm", "rollout_func", "tools", "environments", "chat_template_kwargs")
FOLLOW_ROLLOUTS = (
    AtTrainer("rollout", around=_enter, place=places.AtRollout.CONTEXT, reads=_WAYS_TO_SAMPLE),
    AtTrainer("pairs", around=_enter, place=places.AtRollout.CONTEXT, reads=_WAYS_TO_SAMPLE),
    AtTrainer("rewards", around=_leave, place=places.Rewards.CONTEXT),
)


def current_rollout(trainer: Trainer) -> Rollout | None:
    """Returns this trainer's rollout, if this thread is in one. It needs `FOLLOW_ROLLOUTS`."""
    return context.rollout if context.rollout and context.rollout.trainer is trainer else None


def rollout_through_vllm() -> Rollout | None:
    """Returns this thread's rollout, if vLLM samples it and its processor takes images. It needs `FOLLOW_ROLLOUTS`."""
    rollout = context.rollout
    return rollout if rollout and getattr(rollout.trainer, "use_vllm", False) and sees_images(rollout.trainer) else None


def rollout_by(model: Module) -> Rollout | None:
    """Returns the rollout that this model samples for. It needs `FOLLOW_ROLLOUTS`."""
    rollout = context.rollout
    return rollout if rollout and any(model is part for part in submodules(rollout.trainer.model)) else None


def at_sampling(edit: Callable[[Rollout, Call], None], place: places.Generate) -> list[Fix]:
    """Returns the fixes that run `edit` before the policy's `generate()`, when that is given a generation config."""

    @functools.wraps(edit)
    def prepare(call: Call) -> None:
        if call.get("generation_config") is not None and (rollout := rollout_by(call.instance)):
            edit(rollout, call)

    paged = EachClass("generate_batch", prepare=prepare, place=place)
    return [*FOLLOW_ROLLOUTS, Wrap(GENERATE, prepare=prepare, place=place, needs=("generation_config",)), paged]


def at_processor(method: str, edit: Callable[[Rollout, Call], Any], place: places.AtProcessor) -> list[Fix]:
    """Returns the fixes that run `edit` round this method of the trainer's own processor, if that takes images."""

    @functools.wraps(edit)
    def around(call: Call) -> object:
        rollout = context.rollout
        if not rollout or call.instance is not rollout.trainer.processing_class or not sees_images(rollout.trainer):
            return call.run()
        if "conversation" in call.kwargs and len(call.args) == 1:  # Qwen3-Omni's processor has another name for it
            call.args.append(call.kwargs.pop("conversation"))
        is_super_call = next(cls for cls in type(call.instance).__mro__ if method in vars(cls)) is not call.seam.owner
        return call.run() if is_super_call else edit(rollout, call)

    base = "transformers.processing_utils:ProcessorMixin"
    return [*FOLLOW_ROLLOUTS, EachClass(method, target=base, around=around, place=place)]
