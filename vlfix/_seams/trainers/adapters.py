"""Where each trainer keeps the steps that fixes share. A new trainer is one more entry in `ADAPTERS`."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vlfix._engine.records import Fix, Wrap
from vlfix._seams.models import Module, is_fsdp, names_used

Step = Literal[
    "constructor",
    "sampler",
    "batches",
    "rollout",  # from a list of rows to a batch for the loss
    "pairs",  # online DPO's whole step, from a dict of columns
    "planning",  # the first point at which the prompts are final
    "turn",
    "tools",
    "rewards",
    "scoring",  # cuts its batch into chunks, and gives log-probs
    "hidden states",  # takes its batch whole
    "loss",
]
_ROLLOUT = "_generate_and_score_completions"
_HIDDEN_STATES = "_get_last_hidden_state"


@dataclass(frozen=True)
class Method:
    name: str
    releases: str = ""
    """The TRL releases that have it, where they are fewer than the trainer's."""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    module: str
    name: str
    releases: str
    """The TRL releases that have it. For all but GRPO, those in which it takes pictures."""
    methods: Sequence[tuple[Step, Method]]
    scoring_signature: str | None = None
    """The method that spells out the scoring method's parameters, where that one takes `*args`."""

    def method(self, step: Step) -> str | None:
        return next((method.name for own, method in self.methods if own == step), None)


_SHARED: list[tuple[Step, Method]] = [
    ("constructor", Method("__init__")),
    ("sampler", Method("_get_train_sampler", ">=0.20")),
    ("batches", Method("_prepare_inputs")),
    ("rollout", Method(_ROLLOUT)),
    ("planning", Method("_generate", ">=0.24")),
    ("loss", Method("compute_loss")),
]
_REWARDED: list[tuple[Step, Method]] = [
    *_SHARED,
    ("rewards", Method("_calculate_rewards")),
    ("scoring", Method("_get_per_token_logps_and_entropies")),
]


def _with_tools(releases: str) -> list[tuple[Step, Method]]:
    return [("tools", Method("_tool_call_loop", releases)), ("turn", Method("_generate_single_turn", releases))]


GRPO = Adapter(
    module="trl.trainer.grpo_trainer",
    name="GRPOTrainer",
    releases=">=0.14",
    methods=[
        *_REWARDED,
        *_with_tools(">=1.1"),
        ("planning", Method(_ROLLOUT, "<0.24")),
        ("hidden states", Method(_HIDDEN_STATES, ">=0.20,<1.14")),  # for Liger's loss
    ],
    scoring_signature="_full_logits_logps",
)
RLOO = Adapter(module="trl.trainer.rloo_trainer", name="RLOOTrainer", releases=">=0.24", methods=_REWARDED)
DISTILLATION = Adapter(
    module="trl.trainer.distillation_trainer",
    name="DistillationTrainer",
    releases=">=1.10",
    methods=[*_SHARED, *_with_tools(">=1.11"), ("hidden states", Method(_HIDDEN_STATES))],
)
ONLINE_DPO = Adapter(
    module="trl.experimental.online_dpo.online_dpo_trainer",
    name="OnlineDPOTrainer",
    releases=">=0.26",
    methods=[
        ("constructor", Method("__init__")),
        ("pairs", Method("training_step")),
        ("planning", Method("training_step")),
        ("rewards", Method("_calculate_rewards_from_functions")),
    ],
)
_EARLY_ONLINE_DPO = dataclasses.replace(ONLINE_DPO, module="trl.trainer.online_dpo_trainer", releases=">=0.23,<0.26")
ADAPTERS = [GRPO, RLOO, DISTILLATION, ONLINE_DPO, _EARLY_ONLINE_DPO]
BATCHED = (GRPO.name, RLOO.name, DISTILLATION.name)
"""Those whose rollout ends in a batch for the loss."""


def adapter_of(trainer: Any) -> Adapter:
    names = [(cls.__module__, cls.__name__) for cls in type(trainer).__mro__]
    return next(adapter for adapter in ADAPTERS if (adapter.module, adapter.name) in names)


def names_in_the_rollout(trainer: Any) -> set[str]:
    """What the stock method that builds the loss's batch mentions. Online DPO has no such method."""
    adapter = adapter_of(trainer)
    return names_used(getattr(sys.modules[adapter.module], adapter.name), adapter.method("rollout") or "")


@dataclass(frozen=True, eq=False)
class AtTrainer(Fix):
    """That step of every trainer that has it."""

    step: Step

    def targets(self) -> Sequence[Wrap]:
        own: dict[str, Any] = {each.name: getattr(self, each.name) for each in dataclasses.fields(Fix)}
        del own["only_on"]  # the patch has already judged it
        return [
            Wrap(
                f"{adapter.module}:{adapter.name}.{method.name}",
                adapter.scoring_signature if step == "scoring" else None,
                adapter.name,
                only_on={"trl": ",".join(filter(None, (adapter.releases, method.releases)))},
                **own,
            )
            for adapter in ADAPTERS
            for step, method in adapter.methods
            if step == self.step
        ]


@dataclass
class TrainerState:
    """All that vlfix keeps on a trainer."""

    has_image_column: bool = False
    """Unlike having an image, this is the same on every rank."""
    kinds: frozenset[str] = frozenset()
    """The kinds of media that any rank has had in a prompt."""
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
    return any(map(is_fsdp, {type(module) for module in model.modules()}))
