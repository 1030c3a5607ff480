"""The probe of tower-precision."""

import functools
from collections.abc import Iterator

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from transformers import GenerationMixin

from vlfix._lab.case import Case, case
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING, step_in_roundings
from vlfix._lab.steps.written import WrittenStep


def _rollout_error(family: str, adapters: str | None, _rank: int) -> float:
    """Measures a rollout with the tower's blocks wrapped, which accelerate does only on an accelerator."""
    step = WrittenStep(family, adapters=adapters, bf16=True, use_cpu=True, per_device_train_batch_size=4)
    trainer = step.trainer
    blocks = next(part for name, part in trainer.model.named_modules() if name.endswith("visual.blocks"))
    precision, cpu = MixedPrecision(torch.bfloat16, cast_root_forward_inputs=False), torch.device("cpu")
    for index, block in enumerate(blocks):
        blocks[index] = FullyShardedDataParallel(block, mixed_precision=precision, use_orig_params=True, device_id=cpu)
    trainer.model._original_forward = trainer.model.forward
    trainer.model.forward = torch.autocast("cpu", torch.bfloat16)(trainer.model.forward)
    trainer._generate_and_score_completions([trainer.train_dataset[row] for row in (0, 0, 1, 1)])
    return step.error_of(step.seen.rollout)


def _mixed_precision(family: str, adapters: str | None = None) -> float:
    return float(max(on_two_ranks(functools.partial(_rollout_error, family, adapters), patience=5)))


def _bf16_weights(family: str) -> float:
    return step_in_roundings(Plan(family, ["s", "s"], precision="bf16", is_lora=True))


def cases() -> Iterator[Case]:
    yield case(_mixed_precision, "qwen2_5_vl", "text", tolerance=0.2)  # bf16's own noise
    if hasattr(GenerationMixin, "_prepare_multimodal_encoder_kwargs_for_generation"):
        yield case(_mixed_precision, "qwen2_5_vl", tolerance=0.2)
        yield case(_bf16_weights, "aria", tolerance=MOST_TIMES_THE_ROUNDING)
