"""Builds the stock trainer that takes a plan's step."""

import contextlib
import dataclasses
import importlib
import os
from typing import Any

import datasets
import torch
import transformers

from vlfix._lab.case import Unavailable, forget_the_last_precision
from vlfix._lab.models import Hardware
from vlfix._lab.shrinking import randomise
from vlfix._lab.shrinking.configs import EOS
from vlfix._lab.steps.plan import LONGEST, Plan, adapters
from vlfix._seams.upstream import Module, Processor


def _dataset(plan: Plan) -> object:
    if plan.dataset is not None:
        return plan.dataset

    def made(row: int) -> dict[str, Any]:
        media, cells = plan.media(row), {"prompt": [{"role": "user", "content": plan.question(row)}], "row": row}
        if plan.source == "environment":
            return cells
        if plan.source != "column":
            content = [*media, {"type": "text", "text": plan.question(row)}]
            return cells | {"prompt": [{"role": "user", "content": content}]}
        images = [part["image"] for part in media]
        is_single = all(
            len(row_media) == 1 and (row_media != "-" or plan.trainer == "OnlineDPO") for row_media in plan.rows
        )
        return cells | ({"image": next(iter(images), None)} if is_single else {"images": images})

    def columns(batch: dict[str, list[int]]) -> dict[str, list[Any]]:
        rows = list(map(made, batch["row"]))
        return {name: [row[name] for row in rows] for name in rows[0]}

    return datasets.Dataset.from_dict({"row": range(len(plan.rows))}).with_transform(columns)


def _own_rollout(prompts: list[Any], trainer: Any) -> dict[str, object]:
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "padding": True}
    batch = trainer.processing_class.apply_chat_template(prompts, return_tensors="pt", **options).to(Hardware.device)
    with torch.no_grad():
        sampled = trainer.model.generate(**batch, generation_config=trainer.generation_config)
    completions = [ids[: ids.index(EOS) + 1] for ids in sampled[:, batch["input_ids"].shape[1] :].tolist()]
    prompt_ids = [
        ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


def _classes(name: str) -> tuple[Any, Any]:
    for module in ("trl", "trl.experimental.online_dpo")[:: -1 if name == "OnlineDPO" else 1]:
        with contextlib.suppress(ImportError, AttributeError):
            return tuple(getattr(importlib.import_module(module), name + part) for part in ("Trainer", "Config"))
    raise Unavailable(f"this TRL has no {name}Trainer")


def arguments_for(plan: Plan, folder: str, has_experts: bool = False) -> Any:
    config = _classes(plan.trainer)[1]
    fields = {each.name for each in dataclasses.fields(config)}
    draws = len(plan.rows) * (2 if plan.trainer in ("GRPO", "RLOO") else 1) // int(os.environ.get("WORLD_SIZE", 1))
    size = draws if plan.trainer == "OnlineDPO" else 2 - draws % 2
    settings: dict[str, Any] = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    settings |= {"output_dir": folder, "bf16": plan.precision != "fp32"}
    settings |= {"use_cpu": Hardware.device == "cpu", "disable_tqdm": True, "remove_unused_columns": False}
    settings |= {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "temperature": 1.0, "top_k": 0}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": draws // size}
    settings |= {"num_generations": 2, "shuffle_dataset": False}
    # The experts' balancing loss is worked out, and kept out of the gradient.
    settings |= {"router_aux_loss_coef": 1e-20 * has_experts}
    settings |= {"max_completion_length": LONGEST, "max_new_tokens": LONGEST, "max_prompt_length": None}
    settings |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": plan.is_reentrant}}
    # The reference model's log-probs are judged, and kept out of the gradient.
    settings |= {"beta": 1e-12 * plan.has_reference} if plan.trainer in ("GRPO", "RLOO") else {}
    settings |= {"loss_type": "dr_grpo"} if plan.trainer == "GRPO" else {}
    forget_the_last_precision()
    arguments = config(**{name: value for name, value in settings.items() if name in fields} | plan.settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # with several GPUs in view, Trainer would use DataParallel
    return arguments


def trainer_for(plan: Plan, model: Module, processor: Processor, folder: str, **more: object) -> Any:
    cls = _classes(plan.trainer)[0]
    arguments = arguments_for(plan, folder, hasattr(model.config.get_text_config(), "output_router_logits"))

    class Scene:
        def reset(self, row: int, **_: object) -> object:
            return plan.media(row) or None

    more |= {"teacher_model": plan.build()[0]} if plan.trainer == "Distillation" else {"reward_funcs": plan.reward}
    more |= {"rollout_func": _own_rollout} if plan.source == "rollout_func" else {}
    more |= {"environment_factory": Scene} if plan.source == "environment" else {}
    more |= {"peft_config": adapters(model, plan.adapts_the_tower)} if plan.is_lora else {}
    cls = plan.subclass(cls) if plan.subclass else cls
    trainer = cls(model=model, args=arguments, train_dataset=_dataset(plan), processing_class=processor, **more)
    randomise(trainer.model, only="lora_")
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
