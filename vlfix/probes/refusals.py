"""Probes of data that the installed TRL cannot train on: it must be used in full, or refused by name."""

from collections.abc import Iterator

from trl import GRPOConfig, GRPOTrainer

from .._fault import matches
from .._stack import detect
from ._case import Case, case, refusal
from ._models import build
from ._processors import processor
from ._training import Watched, arguments, dataset


def _right_or_refused(trainer: Watched, *words: str) -> float:
    try:
        trainer.run()
    except ValueError as error:
        if all(word in str(error) for word in words):
            return 0
        raise
    return trainer.loss_error()


def _images_column(family: str) -> float:
    return _right_or_refused(Watched(family, dataset(column="images")), "`images` column", "TRL 0.24")


def _text_only_trainer(family: str) -> float:
    prepare = processor(family)
    for name in ("pad_token", "pad_token_id", "bos_token_id", "eos_token_id"):  # these releases expect a tokenizer
        setattr(prepare, name, getattr(prepare.tokenizer, name))
    parts = {"args": arguments(), "train_dataset": dataset(), "processing_class": prepare}
    trainer = GRPOTrainer(build(family), lambda completions, **_: [0.0] * len(completions), **parts)
    return refusal(trainer.train, "has images", "TRL 0.20")


def ignored_columns() -> Iterator[Case]:
    takes_images = matches({"trl": ">=0.20"}, detect())
    yield case(_images_column, "qwen2_5_vl") if takes_images else case(_text_only_trainer, "qwen2_vl")


def _limit(family: str, tokens: int) -> float:
    return _right_or_refused(Watched(family, max_prompt_length=tokens), f"max_prompt_length={tokens} would cut")


def short_limit() -> Iterator[Case]:
    if "max_prompt_length" in GRPOConfig.__dataclass_fields__:
        yield case(_limit, "qwen2_5_vl", 4)
        yield case(_limit, "qwen2_5_vl", 12)
