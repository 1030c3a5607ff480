"""The model under test, and what the checks need to know of it and of its ranks."""

import functools
from dataclasses import dataclass
from typing import TypeVar

import torch

from vlfix._seams.models import beneath_peft, is_model, submodules, token_id, uses_fsdp
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.trainers.samples import KINDS
from vlfix._seams.upstream import Device, Module, Processor

_Value = TypeVar("_Value")


def wrappers_of(model: Module) -> list[Module]:
    """Returns the model, and each one beneath the wrappers of DDP, DeepSpeed, FSDP and torch.compile."""
    inner = [model._modules[name] for name in ("module", "_fsdp_wrapped_module", "_orig_mod") if name in model._modules]
    return [model, *wrappers_of(inner[0])] if inner and not is_model(type(model)) else [model]


def of_all_ranks(value: _Value) -> list[_Value]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [value]
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


@dataclass
class Policy:
    wrapped: Module
    """As the trainer calls it."""
    processor: Processor = None
    temperature: float = 1.0
    mixed_precision: str = "no"
    fuses_the_temperature: bool = True
    """Whether a fused head, if the trainer has one, is known to divide by this temperature."""

    @functools.cached_property
    def model(self) -> Module:
        return wrappers_of(self.wrapped)[-1]

    @functools.cached_property
    def core(self) -> Module:
        """The transformers model, beneath PEFT or a user's own module."""
        base = beneath_peft(self.model)
        return next((module for module in submodules(base) if is_model(type(module))), base)

    @functools.cached_property
    def head(self) -> Module:
        heads = (each.get_output_embeddings() for each in submodules(self.core) if is_model(type(each)))
        return next((head for head in heads if head is not None), None)  # type: ignore[return-value]

    @functools.cached_property
    def round_the_decoder(self) -> list[Module]:
        """The transformers models that hold the token embeddings, from the outermost to the decoder."""
        embeddings = self.core.get_input_embeddings()
        return [each for each in submodules(self.core) if is_model(type(each)) and embeddings in submodules(each)]

    @property
    def is_an_encoder_decoder(self) -> bool:
        return is_model(type(self.core)) and bool(getattr(self.core.config, "is_encoder_decoder", False))

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why its calls cannot be checked."""
        if not is_model(type(self.core)):
            return "the model is not a transformers model"
        if self.is_an_encoder_decoder:
            return "the model is an encoder-decoder"
        try:
            return None if self.head is not None and self.round_the_decoder else "the model has no language-model head"
        except (AttributeError, NotImplementedError):
            return "the model does not name its embeddings and its head"

    @functools.cached_property
    def is_sharded(self) -> bool:
        """An extra backward pass would then leak into the step's gradients."""
        return type(self.wrapped).__module__.startswith("deepspeed") or self.is_in_lockstep

    @functools.cached_property
    def is_in_lockstep(self) -> bool:
        """Every forward is then a collective, so each rank must make the same ones."""
        return uses_fsdp(self.wrapped) or any(hasattr(weight, "ds_id") for weight in self.model.parameters())

    def of_each_rank(self, value: _Value) -> list[_Value]:
        """Gathers a value from the ranks that must agree on whether to make a pass."""
        return of_all_ranks(value) if self.is_in_lockstep else [value]

    @functools.cached_property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(weight.device for weight in self.model.parameters() if not weight.is_meta))

    @functools.cached_property
    def tokenizer(self) -> Processor:
        return getattr(self.processor, "tokenizer", self.processor)

    def special_id(self, kind: str) -> int | None:
        owners = self.tokenizer, self.core.config, self.core.config.get_text_config()
        ids = [getattr(owner, f"{kind}_token_id", None) for owner in owners]
        return next((each for each in ids if isinstance(each, int)), None)

    @functools.cached_property
    def placeholders(self) -> set[int]:
        return {each for kind in KINDS if (each := token_id(self.core.config, kind)) is not None}

    @functools.cached_property
    def sees_images(self) -> bool:
        return any("pixel" in name or "image" in name for name in inputs_taken(self.core))

    @functools.cached_property
    def head_temperature(self) -> float:
        """For the head's own output. Some models scale it down, and would otherwise show that much more noise."""
        config = self.core.config.get_text_config()
        scale = (getattr(config, "logits_scaling", None) or 1) / (getattr(config, "logit_scale", None) or 1)
        return self.temperature * max(scale, 1)
