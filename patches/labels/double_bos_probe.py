"""The probe of double-bos."""

import importlib
import tempfile
from collections.abc import Iterator

from vlfix._lab import families
from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import BOS
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.models import build


def _templated_text(family: str, given: str) -> float:
    """Returns the number of BOS tokens too many, or too few, in SFT's first batch."""
    trl, datasets = map(importlib.import_module, ("trl", "datasets"))
    processor, rows = families.processor(family), datasets.Dataset.from_dict({"text": ["<s>Hello", "Hello"]})
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", per_device_train_batch_size=2)
        processing_class = processor if given == "processor" else processor.tokenizer
        trainer = trl.SFTTrainer(build(family), arguments, train_dataset=rows, processing_class=processing_class)
        ids = next(iter(trainer.get_train_dataloader()))["input_ids"]
    return float(((ids == BOS).sum(1) - 1).abs().sum())


def cases() -> Iterator[Case]:
    for family in families.present("gemma3") if has_trl(">=0.22") else ():
        yield case(_templated_text, family, "tokenizer")
        if has_trl(">=0.24"):  # before that, a processor is only for rows with images
            yield case(_templated_text, family, "processor")
