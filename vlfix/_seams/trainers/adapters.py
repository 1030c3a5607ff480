"""Where each trainer keeps the steps that fixes share. A new trainer is one more entry in `ADAPTERS`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vlfix._engine.records import Fix, Wrap
from vlfix._seams.models import Module

Step = Literal["constructor", "batches", "rollout", "rewards", "scoring", "loss"]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    module: str
    name: str
    releases: str
    """The TRL releases that have it."""
    methods: Mapping[Step, str]
    scoring_signature: str | None = None
    """The method that spells out the scoring method's parameters, where that one takes `*args`."""


GRPO = Adapter(
    module="trl.trainer.grpo_trainer",
    name="GRPOTrainer",
    releases=">=0.14",
    methods={
        "constructor": "__init__",
        "batches": "_prepare_inputs",
        "rollout": "_generate_and_score_completions",
        "rewards": "_calculate_rewards",
        "scoring": "_get_per_token_logps_and_entropies",
        "loss": "compute_loss",
    },
    scoring_signature="_full_logits_logps",
)
ADAPTERS = [GRPO]


@dataclass(frozen=True, eq=False)
class AtTrainer(Fix):
    """That step of every trainer that has it."""

    step: Step

    def targets(self) -> Sequence[Wrap]:
        own: dict[str, Any] = {each.name: getattr(self, each.name) for each in dataclasses.fields(Fix)}
        del own["only_on"]  # the patch has already judged it
        return [
            Wrap(
                f"{adapter.module}:{adapter.name}.{adapter.methods[self.step]}",
                adapter.scoring_signature if self.step == "scoring" else None,
                adapter.name,
                only_on={"trl": adapter.releases},
                **own,
            )
            for adapter in ADAPTERS
            if self.step in adapter.methods
        ]


@dataclass
class TrainerState:
    """All that vlfix keeps on a trainer."""

    has_image_column: bool = False
    """Unlike having an image, this is the same on every rank."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a fault keeps for itself, under a key that starts with its id."""

    def is_first(self, key: str) -> bool:
        is_first, self.notes[key] = key not in self.notes, True
        return is_first


def state_of(trainer: Any) -> TrainerState:
    return vars(trainer).setdefault("_vlfix", TrainerState())


def bare_model(trainer: Any) -> Module:
    model = trainer.model
    while not hasattr(model, "config"):  # DDP and FSDP wrappers
        model = model.module
    return model


def sees_images(trainer: Any) -> bool:
    return hasattr(trainer.processing_class, "image_processor")


def uses_fsdp(model: Module) -> bool:
    classes = {type(module) for module in model.modules()}
    return any(base.__name__ in ("FullyShardedDataParallel", "FSDPModule") for cls in classes for base in cls.__mro__)
