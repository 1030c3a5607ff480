"""The probe of zero-stale-trace. It uses the stand-in that starts DeepSpeed on a CPU."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from vlfix._lab.case import Case, case
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.mixed_ranks import step_error, whole_weights


def _with_a_pass_first(trainer: Any) -> None:
    """DeepSpeed records the first pass that it sees, as it would an evaluation's."""

    class OnePass(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            with torch.no_grad():
                trainer.model_wrapped(input_ids=torch.tensor([[20, 21]]))

    trainer.add_callback(OnePass())


def _a_rollout_during_a_record(family: str) -> float:
    settings = functools.partial(sharding.arguments, "zero3")
    return step_error(family, _with_a_pass_first, whole_weights, settings, rows="s s s s", is_lora=True)


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("deepspeed"):
        yield case(_a_rollout_during_a_record, "llava")
