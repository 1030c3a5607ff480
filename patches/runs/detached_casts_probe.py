"""The probe of detached-casts."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.models import Hardware, build, gradients
from vlfix._lab.samples import padded, two_prompts
from vlfix._seams.upstream import Module, Tensor


def trainer_with_a_look_first(family: str, folder: str, looks_first: bool = True) -> Any:
    class LookingFirst(transformers.Trainer):
        def compute_loss(self, model: Module, inputs: dict[str, Any], **_: object) -> Tensor:
            with torch.autocast(Hardware.device, torch.bfloat16):
                if looks_first:
                    with torch.no_grad():
                        model(**inputs, use_cache=False)
                return model(**inputs, use_cache=False).logits[:, -2:].float().log_softmax(-1)[..., 40].sum()

    settings = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    settings |= {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "use_cpu": Hardware.device == "cpu"}
    arguments = transformers.TrainingArguments(folder, **settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return LookingFirst(build(family), arguments, lambda _: padded(two_prompts(family)), [{}])


def _gradient(family: str, looks_first: bool) -> Tensor:
    found = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = trainer_with_a_look_first(family, folder, looks_first)
        trainer.create_optimizer()
        trainer.optimizer.register_step_pre_hook(lambda *_: found.append(gradients(trainer.model)))
        trainer.train()
    return found[0]


def _a_look_first(family: str) -> float:
    return relative_gap(_gradient(family, looks_first=True), _gradient(family, looks_first=False))


def cases() -> Iterator[Case]:
    yield case(_a_look_first, "llava")
