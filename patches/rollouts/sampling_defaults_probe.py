"""The probe of sampling-defaults."""

from collections.abc import Iterator
from typing import Any

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import FIRST_WORD, IMAGE
from vlfix._lab.steps.written import WrittenStep


def _rollouts_changed(family: str) -> int:
    """Counts the rollouts that differ from those of a checkpoint with no defaults of its own, at one seed."""
    options: dict[str, Any] = {
        "is_steered": False,
        "generation_kwargs": {"suppress_tokens": list(range(IMAGE, FIRST_WORD))},
    }
    right, step = WrittenStep(family, **options).run(), WrittenStep(family, **options)
    defaults = {"do_sample": True, "temperature": 1e-6, "top_p": 0.001, "top_k": 1, "repetition_penalty": 1.05}
    vars(step.trainer.model.generation_config).update(defaults, transformers_version="4.50.0", _from_model_config=False)
    found, wanted = (list(map(each.completion, each.seen.rows)) for each in (step.run(), right))
    return sum(one != other for one, other in zip(found, wanted, strict=True))


def cases() -> Iterator[Case]:
    yield case(_rollouts_changed, "llava")
