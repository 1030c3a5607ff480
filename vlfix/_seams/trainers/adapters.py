"""Where each trainer keeps the steps that fixes share. A new trainer is one more entry in `ADAPTERS`."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vlfix._engine.records import EachClass, Fix, Wrap
from vlfix._seams.models import Module, is_fsdp, names_used, takes

Step = Literal[
    "constructor",
    "sampler",
    "batches",
    "rollout",  # from a list of rows to a batch for the loss
    "pairs",  # online DPO's whole step, from a dict of columns
    "pair sampling",  # from its prompts to padded ids and masks
    "pair scoring",
    "planning",  # the first point at which the prompts are final
    "sampling",  # from prompts to lists of completion ids
    "turn",  # the same method, where tools may call it again with their images
    "tools",
    "tool suffix",  # the ids that follow a turn in which tools were called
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
    ("sampling", Method("_generate_single_turn", ">=0.24")),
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
        ("tool suffix", Method("_get_tool_suffix_ids", ">=0.29.1")),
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
    methods=[
        *_SHARED,
        *_with_tools(">=1.11"),
        ("tool suffix", Method("_get_tool_suffix_ids", ">=1.11")),
        ("hidden states", Method(_HIDDEN_STATES)),
    ],
)
ONLINE_DPO = Adapter(
    module="trl.experimental.online_dpo.online_dpo_trainer",
    name="OnlineDPOTrainer",
    releases=">=0.26",
    methods=[
        ("constructor", Method("__init__")),
        ("pairs", Method("training_step")),
        ("pair sampling", Method("_generate")),
        ("pair scoring", Method("_forward")),
        ("planning", Method("training_step")),
        ("rewards", Method("_calculate_rewards_from_functions")),
    ],
)
_EARLY_ONLINE_DPO = dataclasses.replace(ONLINE_DPO, module="trl.trainer.online_dpo_trainer", releases=">=0.23,<0.26")
ADAPTERS = [GRPO, RLOO, DISTILLATION, ONLINE_DPO, _EARLY_ONLINE_DPO]
BATCHED = (GRPO.name, RLOO.name, DISTILLATION.name)
"""Those whose rollout ends in a batch for the loss."""


def _bound_class(adapter: Adapter) -> type | None:
    """The class that has this name in TRL now. Unsloth puts a rewritten copy there, and the fixes bind to that."""
    return getattr(sys.modules.get(adapter.module), adapter.name, None)


def adapter_of(trainer: Any) -> Adapter:
    bases = type(trainer).__mro__
    names = [(cls.__module__, cls.__name__) for cls in bases]
    named = (adapter for adapter in ADAPTERS if (adapter.module, adapter.name) in names)
    return next(named, None) or next(adapter for adapter in ADAPTERS if _bound_class(adapter) in bases)


def bound_class_of(trainer: Any) -> type:
    """TRL's class among the trainer's bases, or the rewritten copy that stands in its place."""
    adapter, bases = adapter_of(trainer), type(trainer).__mro__
    in_trl = next((cls for cls in bases if (cls.__module__, cls.__name__) == (adapter.module, adapter.name)), None)
    return in_trl or _bound_class(adapter) or object


def names_in_effect(trainer: Any, method: str) -> set[str]:
    """What the trainer's method mentions, with the methods above it for as long as each calls `super()`."""
    names: set[str] = set()
    for cls in [cls for cls in type(trainer).__mro__ if method in vars(cls)]:
        names |= (own := names_used(cls, method))
        if method not in own:
            break
    return names


def names_in_the_rollout(trainer: Any) -> set[str]:
    """What TRL's method that builds the loss's batch mentions. Online DPO has no such method."""
    return names_used(bound_class_of(trainer), adapter_of(trainer).method("rollout") or "")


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


@dataclass(frozen=True, eq=False)
class InOverrides(Fix):
    """That step in each subclass that overrides it, and takes the parameters in `needs`.

    Such a fix runs twice where the override calls `super()`. It must act only on evidence from the call itself.
    """

    step: Step

    def targets(self) -> Sequence[EachClass]:
        own: dict[str, Any] = {each.name: getattr(self, each.name) for each in dataclasses.fields(Fix)}
        del own["only_on"]  # the patch has already judged it
        return [
            EachClass(
                method.name,
                where=functools.partial(_overrides, adapter, method.name, self.needs),
                target=f"{adapter.module}:{adapter.name}",
                trainer=adapter.name,
                only_on={"trl": ",".join(filter(None, (adapter.releases, method.releases)))},
                **own,
            )
            for adapter in ADAPTERS
            for step, method in adapter.methods
            if step == self.step
        ]


def _overrides(adapter: Adapter, method: str, parameters: Sequence[str], cls: type) -> bool:
    return cls not in getattr(_bound_class(adapter), "__mro__", ()) and takes(cls, method, *parameters)


@dataclass
class TrainerState:
    """All that vlfix keeps on a trainer."""

    has_image_column: bool = False
    """Unlike having an image, this is the same on every rank."""
    kinds_of_rows: frozenset[frozenset[str]] = frozenset()
    """Each combination of kinds of media that a row has had, on any rank."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a fault keeps for itself, under a key that starts with its id."""

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of media that any rank has had in a prompt."""
        return frozenset[str]().union(*self.kinds_of_rows)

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
