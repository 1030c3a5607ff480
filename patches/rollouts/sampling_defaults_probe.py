"""The probe of sampling-defaults."""

from collections.abc import Iterator
from typing import Any

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import FIRST_WORD, IMAGE
from vlfix._lab.training import RecordingTrainer


def _rollouts_changed(family: str) -> int:
    """Counts the rollouts that differ from those of a checkpoint with no defaults of its own, at one seed."""
    options: dict[str, Any] = {
        "scripted": False,
        "generation_kwargs": {"suppress_tokens": list(range(IMAGE, FIRST_WORD))},
    }
    right, trainer = RecordingTrainer(family, **options).run(), RecordingTrainer(family, **options)
    defaults = {"do_sample": True, "temperature": 1e-6, "top_p": 0.001, "top_k": 1, "repetition_penalty": 1.05}
    vars(trainer.model.generation_config).update(defaults, transformers_version="4.50.0", _from_model_config=False)
    return len(trainer.run().rollout_logps.keys() ^ right.rollout_logps.keys())


def cases() -> Iterator[Case]:
    yield case(_rollouts_changed, "llava")
