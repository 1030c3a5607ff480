"""The collators in which TRL's SFT, DPO and KTO trainers encode a batch's media."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlfix._engine import selection
from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fix
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.rows import CONVERSATIONS, Row, is_a_conversation
from vlfix._seams.trainers.specs import SPECS
from vlfix._seams.upstream import Config, Dtype, Processor

_VISION_COLLATORS = {method.owner for spec in SPECS for method in spec.methods if method.step == "collation"}
_ATTRIBUTE = "_vlfix"


def at_collator(**fix: Any) -> list[Fix]:
    return [AtTrainer("collation", **fix), AtTrainer("early collation", **fix)]


@dataclass
class Collation:
    """What a collator's fixes know of its trainer. It is kept on the collator, and goes with that to each worker."""

    encoder: Encoder
    config: Config | None = None
    dtype: Dtype | None = None
    datasets: Sequence[Any] = ()
    """Where to look a row's number up, for an error."""
    video_columns: Sequence[str] = ()
    is_rerouted: bool = False
    """Stock would have taken the dataset for text."""
    marking_template: str | None = None
    """The chat template that marks the answers, where vlfix gives SFT the `assistant_only_loss` that TRL refuses."""
    late_cut: tuple[int, str] | None = None
    """DPO's `max_length` and `truncation_mode`, on TRL 0.29, which cuts the ids only after the collator."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Those of the trainer that DPO applied outside its collator, before TRL 0.29."""

    @property
    def processor(self) -> Processor:
        return self.encoder.processor

    def __getstate__(self) -> tuple[object, ...]:
        return vars(self), os.getpid(), [fault.id for fault in selection.patched_faults() if fault.effect]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """A worker that was spawned has not run the script's `apply()`."""
        vars(self).update(state[0])
        if state[1] != os.getpid() and state[2]:
            selection.apply(only=state[2])


def attach(collator: object, collation: Collation) -> None:
    vars(collator)[_ATTRIBUTE] = collation


def collation_of(collator: Any) -> Collation | None:
    """Returns None for a collator that takes no media, and for a subclass that encodes them in its own way."""
    methods = [name for cls in type(collator).__mro__ if not cls.__module__.startswith("trl.") for name in vars(cls)]
    collation, processor = getattr(collator, _ATTRIBUTE, None), getattr(collator, "processor", None)
    if any(name.startswith("_collate") for name in methods) or getattr(collator, "return_tensors", None) != "pt":
        return None
    is_trls = any(cls.__name__ in _VISION_COLLATORS for cls in type(collator).__mro__)
    if is_trls and hasattr(processor, "image_processor"):
        attach(collator, collation := collation or Collation(Encoder(processor)))
        if collation.processor is not processor:
            collation.encoder = Encoder(processor)
    return collation


def conversations_in(row: Row) -> dict[str, list[dict[str, Any]]]:
    return {name: row[name] for name in CONVERSATIONS if row.get(name) and is_a_conversation(row[name])}


def opening_column(row: Row) -> str:
    """Returns the column that a row's images belong in. DPO's prompt may be the start of both its answers."""
    return next((name for name in ("messages", "prompt", "chosen") if name in row), "text")


def edit_examples(edit: Callable[[Collation, Row], Row], place: places.Collator) -> list[Fix]:
    """Returns the fixes that replace, in a copy of each row, the cells that `edit` gives."""

    @functools.wraps(edit)
    def prepare(call: Call) -> None:
        rows, collation = call.get("examples"), collation_of(call.instance)
        if collation and any(changes := [edit(collation, row) for row in rows]):
            acted(edit.__module__)
            call.set("examples", [{**row, **changed} for row, changed in zip(rows, changes, strict=True)])

    return at_collator(prepare=prepare, place=place)
