"""The probe of imageless-rank."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.training import TAKES_IMAGE_LISTS, RecordingTrainer, dataset


def _gradient(family: str, micro_batch: int, rank: int) -> list[float]:
    settings: dict[str, Any] = {"loss_type": "grpo", "use_cpu": True, "ddp_find_unused_parameters": False}
    trainer = RecordingTrainer(family, dataset((1, 1, 0, 0)), per_device_train_batch_size=micro_batch, **settings)
    return trainer.run().recorder.steps[0].tolist()


def _two_ranks(family: str) -> float:
    """Measures two ranks, of which rank 1 has no image, against the mean of a single run on each rank's rows."""
    halves = [dataset((1, 1, 0, 0)).select(rows) for rows in ([0, 1], [2, 3])]
    runs = [RecordingTrainer(family, half, per_device_train_batch_size=4, loss_type="grpo").run() for half in halves]
    right = torch.stack([run.recorder.steps[0] for run in runs]).mean(0).cpu()
    found = on_two_ranks(functools.partial(_gradient, family, 4), patience=5)
    return max(relative_gap(torch.tensor(each), right) for each in found)


def cases() -> Iterator[Case]:
    if TAKES_IMAGE_LISTS:
        yield case(_two_ranks, "qwen2_5_vl")
