"""The probe of first-evaluation."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl, needing_a_kernel
from vlfix._lab.steps.written import WrittenStep, dataset


def _before_and_after_a_step(family: str) -> float:
    """The step changes no weight, so both evaluations must give one loss."""
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 8}
    step = WrittenStep(family, loss_type="dr_grpo", **sizes)  # type: ignore[arg-type]
    with needing_a_kernel():
        before = step.trainer.evaluate(dataset())["eval_loss"]
    return float(abs(before / step.run().trainer.evaluate(dataset())["eval_loss"] - 1))


def cases() -> Iterator[Case]:
    if has_trl(">=0.20"):
        yield case(_before_and_after_a_step, "llava")
