"""The probe of ignored-images."""

from collections.abc import Iterator

from trl import GRPOTrainer

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab.case import Case, case, refusal
from vlfix._lab.families import processor
from vlfix._lab.models import build
from vlfix._lab.steps.written import WrittenStep, arguments, dataset, right_or_refused


def _images_column(family: str) -> float:
    return right_or_refused(WrittenStep(family, dataset(column="images")), "`images` column", "TRL 0.24")


def _text_only_trainer(family: str) -> float:
    prepare = processor(family)
    for name in ("pad_token", "pad_token_id", "bos_token_id", "eos_token_id"):  # these releases expect a tokenizer
        setattr(prepare, name, getattr(prepare.tokenizer, name))
    parts = {"args": arguments(), "train_dataset": dataset(), "processing_class": prepare}
    trainer = GRPOTrainer(build(family), lambda completions, **_: [0.0] * len(completions), **parts)
    return refusal(trainer.train, "has images", "TRL 0.20")


def cases() -> Iterator[Case]:
    takes_images = matches({"trl": ">=0.20"}, detect())
    yield case(_images_column, "qwen2_5_vl") if takes_images else case(_text_only_trainer, "llava")
