"""The probe of accumulation-scale."""

from collections.abc import Iterator

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.steps.written import WrittenStep


def _accumulated(loss_type: str) -> float:
    """Measures accumulated steps against the same eight rows in one micro-batch."""
    whole = WrittenStep("llava", loss_type=loss_type).run()
    split = WrittenStep(
        "llava", loss_type=loss_type, per_device_train_batch_size=4, gradient_accumulation_steps=2
    ).run()
    return relative_gap(split.gradients[0], whole.gradients[0])


def cases() -> Iterator[Case]:
    yield case(_accumulated, "grpo")
    if matches({"trl": ">=0.23"}, detect()):
        yield case(_accumulated, "dapo")
