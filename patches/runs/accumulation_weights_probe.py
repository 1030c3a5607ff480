"""The probe of accumulation-weights."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import Any

import transformers

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families import present
from vlfix._lab.models import Hardware, build, gradients, logits
from vlfix._lab.samples import ImageGrid, samples


def split_error(
    family: str, answers: tuple[int, ...] = (1, 6), trainer: Any = transformers.Trainer, edit: Any = dict
) -> float:
    """Measures a plain `Trainer` with one row in each micro-batch, against the mean over all the answers' tokens."""
    layouts: list[list[int | ImageGrid]] = [[1, ImageGrid(), 1 + length] for length in answers]
    rows = [row.inputs for row in samples(family, *layouts)]
    model, found = build(family), []
    for row, length in zip(rows, answers, strict=True):
        row["labels"] = row["input_ids"].clone()
        row["labels"][:, :-length] = -100
        logps = logits(model, {name: value for name, value in row.items() if name != "labels"}).log_softmax(-1)
        chosen = logps[0, -length - 1 : -1].gather(1, row["input_ids"][0, -length:, None].to(logps.device))
        (-chosen.sum() / sum(answers)).backward()

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: object, **given: Any) -> None:
            found.append(gradients(given["model"]))

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows), "max_steps": 1}
    settings |= {"max_grad_norm": 0, "remove_unused_columns": False, "use_cpu": Hardware.device == "cpu"}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder, report_to="none", save_strategy="no", disable_tqdm=True, **settings
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)
        parts = {"data_collator": lambda batch: edit(batch[0]), "train_dataset": rows, "callbacks": [Recorder()]}
        trainer(build(family), arguments, **parts).train()
    return relative_gap(found[0], gradients(model))


def cases() -> Iterator[Case]:
    for family in present("qwen2_5_vl", "gemma3") if is_loaded_within("transformers", ">=4.48") else ():
        yield case(split_error, family)
