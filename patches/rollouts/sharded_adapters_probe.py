"""The probe of sharded-adapters."""

import functools
from collections.abc import Iterator

from torch.distributed import device_mesh, fsdp

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab.case import Case, case
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.written import WrittenStep


def _rollout_error(family: str, _rank: int) -> float:
    """Measures a rollout. The model is sharded here, since accelerate does that only on an accelerator."""
    step = WrittenStep(family, adapters="text", use_cpu=True, per_device_train_batch_size=4)
    trainer = step.trainer
    fsdp.fully_shard(trainer.model, mesh=device_mesh.init_device_mesh("cpu", (2,)))
    trainer._generate_and_score_completions([trainer.train_dataset[row] for row in (0, 0, 1, 1)])
    return step.error_of(step.seen.rollout)


def _rollout(family: str) -> float:
    return float(max(on_two_ranks(functools.partial(_rollout_error, family), patience=5)))


def cases() -> Iterator[Case]:
    if matches({"transformers": "<5", "torch": ">=2.9"}, detect()):  # FSDP2 runs on a CPU from there
        yield case(_rollout, "llava")
