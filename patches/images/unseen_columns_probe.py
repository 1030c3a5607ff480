"""The probe of unseen-columns."""

import importlib.util
import tempfile
from collections.abc import Iterator
from typing import Any

import datasets
import torch
import transformers
from PIL import Image

from vlfix._lab.case import Case, case, refusal
from vlfix._lab.models import Hardware, build


def _a_collator_that_takes_only_the_ids(family: str) -> float:
    def collate(rows: list[Any]) -> dict[str, Any]:
        return dict.fromkeys(("input_ids", "labels"), torch.tensor([row["input_ids"] for row in rows]))

    rows = datasets.Dataset.from_dict({"input_ids": [[20, 21, 22]] * 2, "img": [None, Image.new("RGB", (16, 16))]})
    with tempfile.TemporaryDirectory() as folder:
        options = {"report_to": "none", "save_strategy": "no", "use_cpu": Hardware.device == "cpu", "max_steps": 1}
        trainer = transformers.Trainer(build(family), transformers.TrainingArguments(folder, **options), collate, rows)
        return refusal(trainer.train, "`img` holds images")


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("accelerate"):
        yield case(_a_collator_that_takes_only_the_ids, "qwen2_vl")
