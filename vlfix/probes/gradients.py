"""Probes of the backward pass under checkpointing."""

import functools
from collections.abc import Iterator

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)

from ._case import Case, Model, case, relative_gap
from ._families import MAIN, present
from ._models import backward, build, enable_checkpointing, in_tower, logits
from ._samples import padded, two_prompts


def wrap_decoder_layers(model: Model, reentrant: bool) -> None:
    """What FSDP's activation checkpointing does."""
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    wrap = functools.partial(checkpoint_wrapper, checkpoint_impl=kind)
    apply_activation_checkpointing(model, wrap, lambda module: type(module).__name__.endswith("DecoderLayer"))


def _replayed(family: str, mode: str) -> float:
    prompts = two_prompts(family)
    # With padding a replay crashes, and without it a reentrant one goes wrong in silence.
    batch = prompts[0].inputs if mode == "reentrant" else padded(prompts)
    model = build(family)
    right = backward(model, logits(model, batch)[:, -3:])
    model = build(family)
    wrap_decoder_layers(model, mode == "reentrant")
    return relative_gap(backward(model, logits(model, batch, use_cache=None)[:, -3:]), right)


def under_torch_wrapper() -> Iterator[Case]:
    for family in present("mllama", "qwen2_vl", "idefics3", "llava"):
        yield case(_replayed, family, "plain")
    yield case(_replayed, "llava", "reentrant")


def _train_only(model: Model, towers: bool) -> Model:
    """Like LoRA: weights inside the repeated layers train, and the embeddings before them do not."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part.isdigit() for part in name.split(".")) and (towers or not in_tower(name)))
    return model


def _reentrant(family: str) -> float:
    batch = padded(two_prompts(family))
    model = _train_only(build(family), towers=True)
    right = backward(model, logits(model, batch)[:, -3:])
    model = _train_only(build(family), towers=True)
    enable_checkpointing(model, reentrant=True)
    model.enable_input_require_grads()
    return relative_gap(backward(model, logits(model, batch)[:, -3:]), right)


def with_frozen_embeddings() -> Iterator[Case]:
    for family in present(*MAIN):
        yield case(_reentrant, family)


def count_hooks(model: Model) -> int:
    return sum(len(module._forward_hooks) for module in model.modules())


def _hooks_added(family: str) -> int:
    """TRL switches checkpointing off and on again round every rollout."""
    model, counts = build(family), []
    for _ in range(3):
        enable_checkpointing(model)
        counts.append(count_hooks(model))
        (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()
    return counts[-1] - counts[0]


def hook_growth() -> Iterator[Case]:
    for family in present("qwen2_vl", "idefics3", "llava"):
        yield case(_hooks_added, family)


def _tower_layers_tracked(family: str) -> int:
    model, tracked = _train_only(build(family), towers=False), []
    enable_checkpointing(model)
    model.enable_input_require_grads()
    layer = next(module for name, module in model.named_modules() if in_tower(name) and name.endswith(".0"))
    layer.register_forward_pre_hook(lambda _, inputs: tracked.append(inputs[0].requires_grad))
    logits(model, padded(two_prompts(family)))
    return int(max(tracked))


def frozen_tower() -> Iterator[Case]:
    for family in present("qwen2_5_vl", "idefics2", "idefics3", "smolvlm", "llava", "gemma3"):
        yield case(_tower_layers_tracked, family)
