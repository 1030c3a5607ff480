"""Builds the tiny models, and runs them."""

import zlib
from typing import Any

import torch

from vlfix._lab import families, outside
from vlfix._lab.case import Batch
from vlfix._lab.families.parts import FIRST_WORD, PAD
from vlfix._seams.upstream import Module, Tensor


class Hardware:
    device = "cpu"


def noise(*shape: int, seed: int | str) -> Tensor:
    """Values in (-1, 1) from integer arithmetic, so that every torch release and device gives the same ones."""
    state = torch.arange(torch.Size(shape).numel(), device="cpu") + zlib.crc32(str(seed).encode()) % 2**24
    for multiplier in (48271, 69621, 16807):
        state = (state * multiplier ^ state >> 7) % (2**31 - 1)
    return (state.double() / 2**30 - 1).float().view(shape)


def randomise_weights(model: Module) -> Module:
    """Draws new weights. Default ones hide faults: attention is nearly uniform, and gates start shut."""
    for name, weight in model.named_parameters():
        draw = noise(*weight.shape, seed=name)
        if weight.ndim > 1:
            weight.data.copy_(draw * 2.2 / weight[0].numel() ** 0.5)
        elif weight.numel() == 1:
            weight.data.fill_(0.8)
        else:
            is_scale = name.endswith("weight") and bool(weight.mean() > 0.5)
            weight.data.copy_(draw * 0.05 + is_scale)
    return model


def build(family: str, attention: str | None = None) -> Module:
    """Returns a tiny model in training mode, with the same weights every time."""
    if family == outside.FAMILY:
        model = outside.SketchModel(outside.SketchConfig())
    else:
        options = {"attn_implementation": attention} if attention else {}
        model = families.part(family, "ForConditionalGeneration")._from_config(families.config(family), **options)
    return randomise_weights(model).to(Hardware.device).train()


def with_bf16_weights(model: Module) -> Module:
    """Casts the weights as loading does. `.to()` would round the rotary frequencies too."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


def placed(batch: Batch, model: Module) -> Batch:
    """Returns a copy on the model's device: some releases write to their inputs."""
    device = next(model.parameters()).device
    return {name: value.to(device, copy=True) if torch.is_tensor(value) else value for name, value in batch.items()}


def logits(model: Module, batch: Batch, **options: object) -> Tensor:
    return model(**placed({"use_cache": False} | batch | options, model)).logits


def rollout(model: Module, batch: Batch, tokens: int = 4, **options: Any) -> tuple[Tensor, Tensor]:
    """Returns the greedy tokens, and the logits behind them."""
    settings = {"do_sample": False, "pad_token_id": PAD, "suppress_tokens": list(range(FIRST_WORD))}
    output = model.generate(
        **placed(batch, model),
        **settings | options,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[:, -tokens:], torch.stack(output.logits[:tokens], 1)


def gradients(model: Module) -> Tensor:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten().float() for p in trainable])


def backward(model: Module, scores: Tensor) -> Tensor:
    """Returns the gradient of a fixed mix of the scores."""
    model.zero_grad()
    (scores.float().log_softmax(-1) * noise(*scores.shape, seed="mix").to(scores.device)).sum().backward()
    return gradients(model)


def enable_checkpointing(model: Module, reentrant: bool = False) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})


def in_tower(name: str) -> bool:
    return not {"visual", "vision_model", "vision_tower"}.isdisjoint(name.split("."))


def train_only(model: Module, towers: bool) -> Module:
    """Freezes weights as LoRA does: those inside the repeated layers train, and the embeddings before them do not."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part.isdigit() for part in name.split(".")) and (towers or not in_tower(name)))
    return model


def as_if_with_adapters(model: Module) -> Module:
    """Marks the model as having adapters, so that transformers hooks its embeddings when checkpointing goes on."""
    model._hf_peft_config_loaded = True
    return model


def count_hooks(model: Module) -> int:
    return sum(len(module._forward_hooks) for module in model.modules())
