"""A step of SFT, DPO or KTO, against the documented loss of each sample alone."""

import contextlib
import copy
import dataclasses
import importlib
import io
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import datasets
import torch
import transformers

from vlfix._lab.case import Unavailable, forget_the_last_precision
from vlfix._lab.installed_trl import has_trl, needing_a_kernel
from vlfix._lab.models import Hardware
from vlfix._lab.shrinking import randomise
from vlfix._lab.steps.alone import Reference, checked_reference, gradient_gap
from vlfix._lab.steps.answers import with_answers
from vlfix._lab.steps.plan import Plan, adapters, letters
from vlfix._seams.upstream import Module, Tensor

FIRST_WITH_IMAGES = {"SFT": ">=0.22", "DPO": ">=0.20", "KTO": ">=1.6"}
_BETA = 0.1
Gradient = dict[str, Tensor]


@dataclass(frozen=True)
class OfflineStep:
    plan: Plan
    """Its source is a column or the messages. A video goes into a `videos` column, or into the messages."""
    trainer: Literal["SFT", "DPO", "KTO"] = "SFT"
    micro_batch: int | None = None
    """By default it holds all of a rank's rows."""
    labels: Literal["completion", "all", "assistant"] = "completion"
    """For SFT. The last two use a `messages` column."""
    max_length: int | None = None
    stored: Callable[[list[dict[str, Any]]], Any] | None = None
    """Makes the dataset of the rows. By default a transform hands them over as they are."""

    def rows(self) -> list[dict[str, Any]]:
        def answer(draw: int) -> list[dict[str, Any]]:
            return [{"role": "assistant", "content": [{"type": "text", "text": letters(draw)}]}]

        rows = []
        for row in range(len(self.plan.rows)):
            media, cells = self.plan.media(row), dict[str, Any]()
            if self.plan.source == "column":
                kinds = {"image"} | ({"video"} if "v" in "".join(self.plan.rows) else set())
                cells = {f"{kind}s": [part[kind] for part in media if kind in part] for kind in kinds}
                media = [{"type": part["type"]} for part in media]
            prompt = [{"role": "user", "content": [*media, {"type": "text", "text": self.plan.question(row)}]}]
            if self.trainer == "DPO":
                cells |= {"prompt": prompt, "chosen": answer(row), "rejected": answer(row + 4)}
            elif self.labels == "completion":
                cells |= {"prompt": prompt, "completion": answer(row)}
                cells |= {"label": row % 3 != 1} if self.trainer == "KTO" else {}
            else:
                cells |= {"messages": prompt + answer(row)}
            rows.append(cells)
        return rows


def as_they_are(rows: list[dict[str, Any]]) -> Any:
    def columns(batch: dict[str, list[int]]) -> dict[str, list[Any]]:
        return {name: [copy.deepcopy(rows[row][name]) for row in batch["row"]] for name in rows[0]}

    return datasets.Dataset.from_dict({"row": range(len(rows))}).with_transform(columns)


def as_files(rows: list[dict[str, Any]], folder: str) -> Any:
    """Stores the rows in Arrow, with each image inside a message as a path."""
    parts = [part for row in rows for part in (row.get("prompt") or row["messages"])[0]["content"]]
    for number, part in enumerate(part for part in parts if "image" in part):
        part["image"].save(path := f"{folder}/{number}.png")
        part["image"] = path
    return datasets.Dataset.from_list(rows)


def _other_weights(plan: Plan) -> tuple[Module, Any]:
    """Returns a reference model that differs from the policy, so that its log-probs count in the gradient."""
    model, processor = plan.build()
    for weight in model.parameters():
        weight.data = weight.data * (0.8 if weight.ndim > 1 else 1)
    return model, processor


def offline_trainer(step: OfflineStep, folder: str, **more: Any) -> Any:
    if not has_trl(FIRST_WITH_IMAGES[step.trainer]):
        raise Unavailable(f"the {step.trainer}Trainer of this TRL takes no images")
    home = importlib.import_module("trl.experimental.kto" if step.trainer == "KTO" and has_trl("<1.8") else "trl")
    plan, config = step.plan, getattr(home, f"{step.trainer}Config")
    (model, processor), rows = plan.build(), len(plan.rows) // int(os.environ.get("WORLD_SIZE", 1))
    size, is_stored = step.micro_batch or rows, step.stored or "v" not in "".join(plan.rows)
    settings: dict[str, Any] = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "bf16": False}
    settings |= {"use_cpu": Hardware.device == "cpu", "disable_tqdm": True, "remove_unused_columns": bool(is_stored)}
    settings |= {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "beta": _BETA}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": -(-rows // size)}
    settings |= {"max_length": step.max_length, "max_prompt_length": None, "truncation_mode": "keep_start"}
    settings |= {"assistant_only_loss": step.labels == "assistant", "average_tokens_across_devices": True}
    # The experts' balancing loss is worked out, and kept out of the gradient.
    settings |= {"router_aux_loss_coef": 1e-20 * hasattr(model.config.get_text_config(), "output_router_logits")}
    settings |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": plan.is_reentrant}}
    fields = {each.name for each in dataclasses.fields(config)}
    forget_the_last_precision()
    arguments = config(folder, **{name: value for name, value in settings.items() if name in fields} | plan.settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)
    if plan.is_lora:
        more |= {"peft_config": adapters(model)}
    elif step.trainer != "SFT":
        more |= {"ref_model": _other_weights(plan)[0]}
    stored = step.stored or ((lambda rows: as_files(rows, folder)) if is_stored else as_they_are)
    # Before 0.29, DPO ends each answer itself.
    processor = with_answers(processor, has_an_end=step.trainer != "DPO" or has_trl(">=0.29"))
    cls = (plan.subclass or (lambda cls: cls))(getattr(home, f"{step.trainer}Trainer"))
    trainer = cls(model=model, args=arguments, train_dataset=stored(step.rows()), processing_class=processor, **more)
    randomise(trainer.model, only="lora_")
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def first_gradient(trainer: Any) -> Gradient:
    found: Gradient = {}

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
            weights = [(name, weight.grad) for name, weight in trainer.model.named_parameters()]
            for name, gradient in [pair for pair in weights if pair[1] is not None]:
                found.setdefault(name, gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.clone())

    trainer.add_callback(Recorder())
    trainer.train()
    return found


def take_offline_step(step: OfflineStep, prepare: Callable[[Any], object] = lambda _: None) -> Gradient:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), needing_a_kernel():
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
            trainer = offline_trainer(step, folder)
        prepare(trainer)
        return first_gradient(trainer)


def right_gradient(step: OfflineStep) -> Gradient:
    plan, rows = step.plan, range(len(step.plan.rows))
    policy = checked_reference(plan)
    base = (
        policy
        if plan.is_lora or step.trainer == "SFT"
        else Reference(replace(plan, maker=lambda: _other_weights(plan)))
    )

    def logps(reference: Reference, row: int, draw: int) -> Tensor:
        if step.labels != "all" and not step.max_length:
            return reference.logps(row, draw)
        whole = reference.logps(row, draw, with_the_prompt=True)
        first = 0 if step.labels == "all" else len(whole) - len(letters(draw)) - 1
        kept = slice(first, step.max_length and step.max_length - 1)
        return whole[kept][reference.are_words(row, draw)[kept]]

    def ratio(row: int, draw: int) -> Tensor:
        with torch.no_grad(), base.model.disable_adapter() if plan.is_lora else contextlib.nullcontext():
            of_the_base = logps(base, row, draw).sum()
        return logps(policy, row, draw).sum() - of_the_base

    def of_kto(row: int) -> Tensor:
        """Its baseline comes from each micro-batch's prompts, with the answers moved on by one."""
        size = step.micro_batch or len(rows)
        batch = rows[row // size * size :][:size]
        baseline = (
            torch.stack([ratio(sample, batch[at - 1]).detach() for at, sample in enumerate(batch)]).mean().clamp(min=0)
        )
        return 1 - (_BETA * (ratio(row, row) - baseline) * (1 if row % 3 != 1 else -1)).sigmoid()

    if step.trainer == "SFT":
        losses = -torch.cat([logps(policy, row, row) for row in rows])
    elif step.trainer == "DPO":
        losses = -torch.stack([_BETA * (ratio(row, row) - ratio(row, row + 4)) for row in rows]).sigmoid().log()
    else:
        losses = torch.stack(list(map(of_kto, rows)))
    losses.mean().backward()
    return {name: weight.grad for name, weight in policy.model.named_parameters() if weight.grad is not None}


def offline_error(step: OfflineStep) -> float:
    return gradient_gap(take_offline_step(step), right_gradient(step))
