"""`DataParallel`, which a plain `python train.py` gets on several GPUs. A stand-in cuts the batch in two."""

import pytest
import torch
import transformers
from stacks import needs

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.models import build, gradients
from vlfix._lab.samples import ImageGrid, padded, samples

pytestmark = needs(transformers=">=4.48")
UNEQUAL, EQUAL = (2, 9, 4, 13, 3, 7, 11, 5), (4,) * 8


def on_two_replicas(self, **inputs):
    halves = [value.chunk(2) if getattr(value, "ndim", 0) else (value, value) for value in inputs.values()]
    # torch's `scatter` also stops at the input that has the fewest chunks.
    parts = [self.module(**dict(zip(inputs, half, strict=True))) for half in zip(*halves, strict=False)]
    return type(parts[0])(loss=torch.cat([torch.atleast_1d(part.loss) for part in parts]))


def labelled(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] < 16, -100)}


def gradient(family, lengths, replicas, accumulation, folder):
    sizes = {"per_device_train_batch_size": 8 // replicas // accumulation, "gradient_accumulation_steps": accumulation}
    settings = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(str(folder), max_steps=1, max_grad_norm=0.0, **sizes, **settings)
    arguments._n_gpu = replicas
    rows, found = samples(family, *([ImageGrid(), length] for length in lengths)), []
    trainer = transformers.Trainer(build(family), arguments, labelled, rows)
    trainer.create_optimizer()
    trainer.optimizer.register_step_pre_hook(lambda *_: found.append(gradients(trainer.model)))
    trainer.train()
    return found[0]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_the_gradient_is_that_of_one_batch(family, accumulation, tmp_path, monkeypatch):
    if not hasattr(transformers.models, family):
        pytest.skip("this release lacks the family")
    monkeypatch.setattr(torch.nn.DataParallel, "forward", on_two_replicas)
    right = gradient(family, UNEQUAL, 1, 1, tmp_path)
    on_stock = [gradient(family, lengths, 2, accumulation, tmp_path) for lengths in (UNEQUAL, EQUAL)]
    assert family != "qwen2_5_vl" or relative_gap(on_stock[0], right) > 0.01
    vlfix.apply(strict=True)
    assert relative_gap(gradient(family, UNEQUAL, 2, accumulation, tmp_path), right) < 1e-5
    if relative_gap(on_stock[1], gradient(family, EQUAL, 1, 1, tmp_path)) < 1e-5:
        assert gradient(family, EQUAL, 2, accumulation, tmp_path).equal(on_stock[1])
