"""The probe of streamed-media."""

import tempfile
from collections.abc import Iterator

import torch
import transformers

from vlfix._lab.case import Batch, Case, case, gap
from vlfix._lab.models import build
from vlfix._lab.samples import ImageGrid, sample


class _Stream(torch.utils.data.IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(range(2))


def _two_images_in_a_row(family: str) -> float:
    batch: Batch = sample(family, [2, ImageGrid(), ImageGrid(), 2]).inputs
    with tempfile.TemporaryDirectory() as folder:
        settings = {"use_cpu": True, "report_to": "none", "remove_unused_columns": False, "max_steps": 1}
        arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=1, **settings)
        trainer = transformers.Trainer(build(family), arguments, lambda _: dict(batch), _Stream())
        return gap(next(iter(trainer.get_train_dataloader()))["pixel_values"], batch["pixel_values"])


def cases() -> Iterator[Case]:
    for family in ("llava", "qwen2_vl"):
        yield case(_two_images_in_a_row, family)
