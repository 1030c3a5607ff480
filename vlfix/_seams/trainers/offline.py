"""TRL's SFT, DPO and KTO trainers, and the collators in which they encode a batch's media."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlfix._engine import selection
from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fix, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.models import takes
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.rows import Row, is_a_conversation
from vlfix._seams.upstream import Config, Dtype, Processor

CONVERSATIONS = ("messages", "prompt", "completion", "chosen", "rejected")
_ATTRIBUTE = "_vlfix"


@dataclass(frozen=True)
class OfflineSpec:
    module: str
    name: str
    releases: str
    """Those in which it takes images."""
    collator: str


SFT = OfflineSpec("trl.trainer.sft_trainer", "SFTTrainer", ">=0.22", "DataCollatorForVisionLanguageModeling")
DPO = OfflineSpec("trl.trainer.dpo_trainer", "DPOTrainer", ">=0.29", "DataCollatorForVisionPreference")
EARLY_DPO = OfflineSpec(DPO.module, DPO.name, ">=0.20,<0.29", "DataCollatorForPreference")
KTO = OfflineSpec("trl.trainer.kto_trainer", "KTOTrainer", ">=1.8", "DataCollatorForVisionUnpairedPreference")
_EARLY_KTO = OfflineSpec("trl.experimental.kto.kto_trainer", KTO.name, ">=1.6,<1.8", KTO.collator)
WITH_A_VISION_COLLATOR = (SFT, DPO, KTO, _EARLY_KTO)
OFFLINE = (*WITH_A_VISION_COLLATOR, EARLY_DPO)
IN_AN_OFFLINE_TRAINER = ("sft_trainer.py", "dpo_trainer.py", "kto_trainer.py")
OFFLINE_NAMES = (SFT.name, DPO.name, KTO.name)


def offline_spec(trainer: object) -> OfflineSpec | None:
    classes = {(cls.__module__, cls.__name__) for cls in type(trainer).__mro__}
    found = (spec for spec in OFFLINE if (spec.module, spec.name) in classes)
    return next((spec for spec in found if is_loaded_within("trl", spec.releases)), None)


def at_offline(method: str, specs: Sequence[OfflineSpec] = OFFLINE, **fix: Any) -> list[Fix]:
    """Returns the fixes on this method of each trainer."""
    return [
        Wrap(f"{spec.module}:{spec.name}.{method}", trainer=spec.name, only_on={"trl": spec.releases}, **fix)
        for spec in specs
    ]


def _is_an_override(spec: OfflineSpec, method: str, needs: tuple[str, ...], cls: type) -> bool:
    return cls not in getattr(sys.modules[spec.module], spec.name).__mro__ and takes(cls, method, *needs)


def in_overrides(method: str, **fix: Any) -> list[Fix]:
    """Returns the fixes on this method of each subclass that overrides it, and takes the parameters in `needs`."""
    return [
        EachClass(
            method,
            where=functools.partial(_is_an_override, spec, method, fix["needs"]),
            target=f"{spec.module}:{spec.name}",
            trainer=spec.name,
            only_on={"trl": spec.releases},
            **fix,
        )
        for spec in OFFLINE
    ]


def at_collator(specs: Sequence[OfflineSpec] = OFFLINE, **fix: Any) -> list[Fix]:
    fix["needs"] = ("examples",)
    return [
        Wrap(f"{spec.module}:{spec.collator}.torch_call", trainer=spec.name, only_on={"trl": spec.releases}, **fix)
        for spec in specs
    ]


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
    is_trls = any(cls.__name__ == spec.collator for cls in type(collator).__mro__ for spec in WITH_A_VISION_COLLATOR)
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
