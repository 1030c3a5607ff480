"""What vlfix needs from each TRL trainer: its methods, their parameters, and its attributes.

Each name is checked when the trainer's module is imported. A new trainer is one more entry in `SPECS`.
"""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from vlfix._engine.stack import is_loaded_within

Step = Literal[
    "constructor",
    "sampler",
    "batches",
    "rollout",  # from a list of rows to a batch for the loss
    "pairs",  # online DPO's whole step, from a dict of columns
    "pair sampling",  # from its prompts to padded ids and masks
    "pair scoring",
    "planning",  # the first point at which the prompts are final
    "tokenizing",  # from those to their ids
    "sampling",  # from prompts to lists of completion ids
    "turn",  # the same method, where tools may call it again with their images
    "image inputs",  # from each row's list of images to the model's inputs
    "tools",
    "tool suffix",  # the ids that follow a turn in which tools were called
    "rewards",
    "scoring",  # cuts its batch into chunks, and gives log-probs
    "hidden states",  # takes its batch whole
    "loss",
    # The rest are those of SFT, DPO and KTO.
    "offline loss",
    "signature columns",
    "dataset",  # tokenizes one that has no images
    "collation",  # of the collator that encodes a batch's media
    "early dataset",  # before TRL 0.29, DPO encodes its rows into the dataset
    "early collation",
    "early prediction",  # which goes round the loss
]
TOOLS, LIGER, VLLM, RESUMING, SEVERAL_RANKS = "tools", "Liger's loss", "vLLM", "resuming", "several ranks"
"""Features that a run may do without, and with them the methods and faults that name them."""


@dataclass(frozen=True)
class Method:
    step: Step
    name: str
    parameters: tuple[str, ...] = ()
    """Those that any fix of this step may read. A fix that reads others names them in its `needs`."""
    releases: str = ""
    """The TRL releases that have it, where they are fewer than the trainer's."""
    feature: str | None = None
    signature_of: str | None = None
    """The method that spells its parameters out, on releases where it takes `*args`."""
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each parameter that these releases no longer have, the one that has taken its place."""
    owner: str | None = None
    """The class of the same module that has it, if that is not the trainer."""


@dataclass(frozen=True, kw_only=True)
class TrainerSpec:
    module: str
    name: str
    releases: str
    """The TRL releases that have it. For all but GRPO, those in which it takes images."""
    methods: Sequence[Method]
    attributes: Mapping[str, str]
    """Those that a fix `reads`, each with the TRL releases that have it. `method:name` is a name in a method's code."""

    @property
    def is_online(self) -> bool:
        return self.method("offline loss") is None

    def method(self, step: Step) -> str | None:
        return next((method.name for method in self.methods if method.step == step), None)

    def bound_class(self) -> type | None:
        """Returns the class that has this name in TRL now. Unsloth puts a rewritten copy there."""
        return getattr(sys.modules.get(self.module), self.name, None)


_ROLLOUT = "_generate_and_score_completions"
_TOKENS = ("input_ids", "attention_mask", "logits_to_keep")
WITH_TENSORS, WITH_IMAGE_LISTS = "<1.21", ">=1.21"
"""The TRL releases whose batches carry the processor's tensors, and those that carry each row's images."""


def _in_both_forms(method: Method, successor: str = "images") -> list[Method]:
    renamed = dict.fromkeys(("pixel_values", "num_images", "multimodal_fields"), successor)
    spans = [",".join(filter(None, (method.releases, span))) for span in (WITH_TENSORS, WITH_IMAGE_LISTS)]
    return [
        dataclasses.replace(method, releases=spans[0]),
        dataclasses.replace(method, releases=spans[1], renamed=renamed),
    ]


_CONSTRUCTOR = Method("constructor", "__init__")
_REWARDS = Method("rewards", "_calculate_rewards", ("inputs",))
_SCORING = Method("scoring", "_get_per_token_logps_and_entropies", ("model", *_TOKENS))
_HIDDEN_STATES = Method("hidden states", "_get_last_hidden_state", ("unwrapped_model", *_TOKENS, "pixel_values"))
_BATCHED = [
    _CONSTRUCTOR,
    Method("sampler", "_get_train_sampler", releases=">=0.20", feature=RESUMING),
    Method("batches", "_prepare_inputs"),
    Method("rollout", _ROLLOUT, ("inputs",)),
    Method("planning", "_generate", ("prompts",), ">=0.24"),
    Method("tokenizing", "_tokenize_prompts", releases=WITH_IMAGE_LISTS, feature="processor_kwargs"),
    Method("sampling", "_generate_single_turn", releases=">=0.24"),
    Method("image inputs", "_get_image_inputs", ("images", "input_ids"), WITH_IMAGE_LISTS),
    Method("loss", "compute_loss", ("inputs",)),
]
_OF_BATCHED = {
    "_logs": ">=0.20",
    "use_vllm": ">=0.14",
    "chat_template_kwargs": ">=0.25",
    "_tokenize_prompts": ">=0.29.1",
    f"{_ROLLOUT}:pixel_values": f">=0.20,{WITH_TENSORS}",
    f"{_ROLLOUT}:num_images": f">=0.24,{WITH_TENSORS}",
    f"{_ROLLOUT}:image_rows": f">=1.7,{WITH_TENSORS}",
    f"{_ROLLOUT}:num_patches": f">=1.11,{WITH_TENSORS}",
    "_generate_single_turn:pad_to_multiple_of": f">=1.16,{WITH_TENSORS}",
    "_prepare_inputs:permute_sequence_dict": ">=1.20",
}
_OF_REWARDED = {
    **_OF_BATCHED,
    "reward_funcs": ">=0.14",
    "beta": ">=0.14",
    "_step": ">=0.20",
    "_buffered_inputs": ">=0.20",
    "aux_loss_enabled": ">=1.7",
}


def _of_tool_loops(releases: str) -> dict[str, str]:
    return {
        f"{_ROLLOUT}:tool_images": f"{releases},{WITH_TENSORS}",
        "_tool_call_loop:split_pixel_values_by_grid": f"{releases},>=1.10,{WITH_TENSORS}",
    }


def _for_tools(releases: str, suffix_releases: str) -> list[Method]:
    return [
        *_in_both_forms(Method("tools", "_tool_call_loop", ("completions", "multimodal_fields"), releases, TOOLS)),
        Method(
            "turn",
            "_generate_single_turn",
            ("prompt_ids", "images", "multimodal_fields"),
            f"{releases},{WITH_TENSORS}",
            TOOLS,
        ),
        Method("tool suffix", "_get_tool_suffix_ids", (), suffix_releases, TOOLS),
    ]


GRPO = TrainerSpec(
    module="trl.trainer.grpo_trainer",
    name="GRPOTrainer",
    releases=">=0.14",
    methods=[
        *_BATCHED,
        *_for_tools(">=1.1", ">=0.29.1"),
        Method("planning", _ROLLOUT, ("inputs",), "<0.24"),
        _REWARDS,
        *_in_both_forms(dataclasses.replace(_SCORING, signature_of="_full_logits_logps")),
        dataclasses.replace(_HIDDEN_STATES, releases=">=0.20,<1.14", feature=LIGER),
    ],
    attributes={
        **_OF_REWARDED,
        **_of_tool_loops(">=1.1"),
        **dict.fromkeys(("loss_type", "top_entropy_quantile", "_metrics"), ">=0.20"),
        **dict.fromkeys(("environments", "_sync_tool_dicts", "_async_tool_dicts"), ">=0.29"),
        **{"rollout_func": ">=0.25", "tools": ">=0.26", "_entropy_bonus_enabled": ">=1.8"},
    },
)
RLOO = TrainerSpec(
    module="trl.trainer.rloo_trainer",
    name="RLOOTrainer",
    releases=">=0.24",
    methods=[*_BATCHED, _REWARDS, *_in_both_forms(_SCORING)],
    attributes=_OF_REWARDED,
)
DISTILLATION = TrainerSpec(
    module="trl.trainer.distillation_trainer",
    name="DistillationTrainer",
    releases=">=1.10",
    methods=[*_BATCHED, *_for_tools(">=1.11", ">=1.11"), *_in_both_forms(_HIDDEN_STATES, "image_inputs")],
    attributes={**_OF_BATCHED, **_of_tool_loops(">=1.11"), "tools": ">=1.11"},
)
ONLINE_DPO = TrainerSpec(
    module="trl.experimental.online_dpo.online_dpo_trainer",
    name="OnlineDPOTrainer",
    releases=">=0.26,<1.21",
    methods=[
        _CONSTRUCTOR,
        Method("pairs", "training_step", ("inputs",)),
        Method("planning", "training_step", ("inputs",)),
        Method("pair sampling", "_generate"),
        Method("pair scoring", "_forward", ("vision_inputs",)),
        Method("rewards", "_calculate_rewards_from_functions"),
    ],
    attributes=dict.fromkeys(("use_vllm", "reward_funcs", "is_vision_model"), ">=0.23"),
)
_EARLY_ONLINE_DPO = dataclasses.replace(ONLINE_DPO, module="trl.trainer.online_dpo_trainer", releases=">=0.23,<0.26")


def _offline(module: str, name: str, releases: str, *methods: Method) -> TrainerSpec:
    shared = [
        _CONSTRUCTOR,
        Method("offline loss", "compute_loss"),
        Method("signature columns", "_set_signature_columns_if_needed"),
    ]
    is_sft = name == "SFTTrainer"
    attributes = {"_is_vlm": ">=0.22" if is_sft else ">=0.29", "aux_loss_enabled": ">=1.7" if is_sft else ">=1.8"}
    if name == "DPOTrainer":
        attributes |= {"is_vision_model": "<0.29", "process_row": "<0.29", "_truncate_inputs": ">=0.29,<1.0"}
    return TrainerSpec(module=module, name=name, releases=releases, methods=[*shared, *methods], attributes=attributes)


def _collation(collator: str, step: Step = "collation") -> Method:
    return Method(step, "torch_call", ("examples",), owner=f"DataCollatorFor{collator}")


_DATASET = Method("dataset", "_prepare_dataset", ("dataset", "processing_class"))
SFT = _offline("trl.trainer.sft_trainer", "SFTTrainer", ">=0.22", _DATASET, _collation("VisionLanguageModeling"))
DPO = _offline("trl.trainer.dpo_trainer", "DPOTrainer", ">=0.29", _DATASET, _collation("VisionPreference"))
KTO = _offline("trl.trainer.kto_trainer", "KTOTrainer", ">=1.8", _DATASET, _collation("VisionUnpairedPreference"))
EARLY_DPO = _offline(
    DPO.module,
    DPO.name,
    ">=0.20,<0.29",
    dataclasses.replace(_DATASET, step="early dataset"),
    _collation("Preference", "early collation"),
    Method("early prediction", "prediction_step", ("model", "inputs")),
)
_EARLY_KTO = dataclasses.replace(KTO, module="trl.experimental.kto.kto_trainer", releases=">=1.6,<1.8")
SPECS = [GRPO, RLOO, DISTILLATION, ONLINE_DPO, _EARLY_ONLINE_DPO, SFT, DPO, KTO, EARLY_DPO, _EARLY_KTO]
BATCHED = (GRPO.name, RLOO.name, DISTILLATION.name)
"""Those whose rollout ends in a batch for the loss."""
OFFLINE = (SFT.name, DPO.name, KTO.name)


def find_spec(trainer: object) -> TrainerSpec | None:
    """Returns the spec of the TRL trainer that this one is or derives from."""
    bases = type(trainer).__mro__
    in_trl = {(cls.__module__, cls.__name__) for cls in bases}
    found = (spec for spec in SPECS if (spec.module, spec.name) in in_trl or spec.bound_class() in bases)
    return next((spec for spec in found if is_loaded_within("trl", spec.releases)), None)


def is_online(trainer: object) -> bool:
    """Says whether this is one of the TRL trainers that vlfix knows, and one that samples."""
    return (spec := find_spec(trainer)) is not None and spec.is_online


def spec_of(trainer: object) -> TrainerSpec:
    """Returns the spec of a trainer that a fix has been called on."""
    return find_spec(trainer) or GRPO
