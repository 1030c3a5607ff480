"""The probe of checkpointing-mode."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.written import WrittenStep


def _gradients(family: str, _rank: int) -> list[list[float]]:
    """Returns the gradients with checkpointing off, and then on. From 5.0 it is reentrant only on request."""
    found = []
    for is_on in (False, True):
        settings: dict[str, Any] = {"gradient_checkpointing": is_on, "per_device_train_batch_size": 4, "use_cpu": True}
        settings |= {"gradient_checkpointing_kwargs": {"use_reentrant": True}} if RELEASE >= (5,) else {}
        transformers.set_seed(0)
        found.append(WrittenStep(family, adapters="text", **settings).run().gradients[0].tolist())
    return found


def _with_adapters(family: str) -> float:
    results = on_two_ranks(functools.partial(_gradients, family), patience=5)
    return max(relative_gap(torch.tensor(found), torch.tensor(right)) for right, found in results)


def cases() -> Iterator[Case]:
    yield case(_with_adapters, "llava")
