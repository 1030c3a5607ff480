"""The probe of sampled-markers."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import FIRST_WORD, IMAGE, OPEN
from vlfix._lab.training import RecordingTrainer


def _favoured(family: str, marker: str) -> float:
    suppressing = {"suppress_tokens": [FIRST_WORD + 95]}
    trainer = RecordingTrainer(family, max_completion_length=2, generation_kwargs=suppressing)
    trainer.favourite = {"placeholder": IMAGE, "opening": OPEN}[marker]
    return trainer.run().loss_error()


def cases() -> Iterator[Case]:
    yield case(_favoured, "qwen2_5_vl", "placeholder")
    yield case(_favoured, "qwen2_5_vl", "opening")
