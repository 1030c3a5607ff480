"""The conditions of a step on a GPU. Each gets the plan's model, and gives the one to train while it holds."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from vlfix._lab.case import Unavailable
from vlfix._lab.models import Hardware
from vlfix._lab.stand_ins import cards, flash
from vlfix._lab.steps.plan import Plan
from vlfix._seams.upstream import Module, Tensor


def with_flash(plan: Plan, name: str = flash.NAMES[0], uses_torchs_kernel: bool = False) -> Plan:
    @contextlib.contextmanager
    def conditions(model: Module) -> Iterator[Module]:
        options = {"takes_fp32": plan.precision == "fp32", "uses_torchs_kernel": uses_torchs_kernel}
        with plan.conditions(model) as model, flash.flash_attention(model, name, **options) as kernels:
            yield model
        if not kernels.calls:
            raise Unavailable("this model chooses its attention as it is built, and was not switched")

    return dataclasses.replace(plan, conditions=conditions)


def on_cards(plan: Plan, layout: str) -> Plan:
    @contextlib.contextmanager
    def conditions(model: Module) -> Iterator[Module]:
        if Hardware.device != "cpu":
            raise Unavailable("the stand-in for several GPUs needs a process that sees none")
        with plan.conditions(model) as model, cards.on_cards(model, cards.LAYOUTS[layout]):
            yield model

    return dataclasses.replace(plan, conditions=conditions, settings=plan.settings | {"use_cpu": False})


def _in_four_bits(model: Module, storage: str) -> Module:
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=storage,
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        options = {"quantization_config": bits, "torch_dtype": torch.bfloat16, "device_map": {"": Hardware.device}}
        return model.from_pretrained(folder, **options)


def with_qlora(plan: Plan, storage: str = "uint8") -> Plan:
    """Trains adapters on bitsandbytes' 4-bit layers. The reference has plain layers, with the values of those."""

    @functools.cache
    def values() -> dict[str, Tensor]:
        try:
            from bitsandbytes.functional import dequantize_4bit

            weights = _in_four_bits(plan.build()[0], storage).named_parameters()
            return {name: dequantize_4bit(w.data, w.quant_state) for name, w in weights if hasattr(w, "quant_state")}
        except Exception as error:
            raise Unavailable(f"it cannot be loaded in 4 bits: {type(error).__name__}: {error}") from error

    def with_those_values() -> tuple[Module, Any]:
        model, processor = plan.build()
        for name, value in values().items():
            model.get_parameter(name).data.copy_(value)
        return model, processor

    def conditions(_: Module) -> contextlib.AbstractContextManager[Module]:
        return plan.conditions(_in_four_bits(plan.build()[0], storage))

    return dataclasses.replace(plan, maker=with_those_values, conditions=conditions, is_lora=True, precision="bf16")
