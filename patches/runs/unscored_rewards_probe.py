"""The probe of unscored-rewards."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, gap
from vlfix._lab.steps.written import WrittenStep, dataset


def _one_answer_without_a_score(family: str) -> float:
    sizes = {"num_generations": 4, "per_device_train_batch_size": 4}
    step = WrittenStep(family, dataset((1,)), reward=lambda **_: [None, -1.0, -2.0, -6.0], **sizes)  # type: ignore[arg-type]
    # The three scored answers have a mean of -3, and a variance of 7.
    return gap(step.run().batch["advantages"], torch.tensor([0.0, 2.0, 1.0, -3.0]) / 7**0.5)


def cases() -> Iterator[Case]:
    yield case(_one_answer_without_a_score, "llava")
