"""The probe of offline-imageless-rank."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import device_mesh, fsdp

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.offline import OfflineStep, right_gradient, take_offline_step
from vlfix._lab.steps.plan import Plan


def shard(trainer: Any) -> None:
    """Wraps the models as accelerate would, which starts FSDP only on a GPU."""
    mesh = device_mesh.init_device_mesh("cpu", (2,))
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        layers = [layer for stack in model.modules() if isinstance(stack, torch.nn.ModuleList) for layer in stack]
        for module in [*layers, model]:
            fsdp.fully_shard(module, mesh=mesh)
    trainer.accelerator.prepare_model = lambda model, **_: model


def _error_of_a_rank(family: str, _: int) -> float:
    step = OfflineStep(Plan(family, ["s", "-"]))
    return gradient_gap(take_offline_step(step, shard), right_gradient(step))


def _two_ranks(family: str) -> float:
    return float(max(on_two_ranks(functools.partial(_error_of_a_rank, family), patience=5)))


def cases() -> Iterator[Case]:
    if has_trl(">=0.22") and is_loaded_within("torch", ">=2.9"):
        yield case(_two_ranks, "qwen2_5_vl")
