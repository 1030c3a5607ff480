"""The probe of flattened-samples."""

import contextlib
import io
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families import processor
from vlfix._lab.families.parts import FIRST_WORD
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.models import Hardware, build, logits
from vlfix._seams.upstream import Module, Tensor


def _samples(lengths: Sequence[int]) -> list[list[int]]:
    return [list(range(FIRST_WORD + row, FIRST_WORD + row + length)) for row, length in enumerate(lengths)]


def flattening_trainer(model: Module, folder: str, lengths: Sequence[int], **settings: Any) -> Any:
    import datasets
    import trl

    fixed: dict[str, Any] = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    fixed |= {"use_cpu": Hardware.device == "cpu", "bf16": False, "max_steps": 1, "max_grad_norm": 0.0}
    arguments = trl.SFTConfig(folder, per_device_train_batch_size=len(lengths), max_length=16, **fixed | settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)
    data = datasets.Dataset.from_dict({"input_ids": _samples(lengths)})
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=processor("llava").tokenizer)


def direction_error(setting: str, attention: str = "sdpa", lengths: Sequence[int] = (5, 9, 3, 7), **more: Any) -> float:
    """Measures the gradient against each sample's alone. Its size is left out: releases differ in what they count."""
    from vlfix._lab.steps.offline import first_gradient  # it needs datasets

    alone = build("llava")
    for sample in _samples(lengths):
        scores = logits(alone, {"input_ids": torch.tensor([sample])})[0, :-1]
        torch.nn.functional.cross_entropy(scores, scores.new_tensor(sample[1:]).long(), reduction="sum").backward()
    right = {name: weight.grad for name, weight in alone.named_parameters() if weight.grad is not None}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        found = first_gradient(
            flattening_trainer(build("llava", attention), folder, lengths, **{setting: True}, **more)
        )

    def direction(gradient: dict[str, Tensor]) -> Tensor:
        return torch.nn.functional.normalize(torch.cat([gradient[name].flatten() for name in right]), dim=0)

    return relative_gap(direction(found), direction(right))


def cases() -> Iterator[Case]:
    for setting in ("packing", "padding_free") if has_trl(">=0.19,<0.26") else ():
        yield case(direction_error, setting)
