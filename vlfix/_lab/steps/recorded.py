"""Runs a plan's step through the stock trainer, and records what its rollout and its loss computed."""

import contextlib
import dataclasses
import importlib
import io
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import datasets
import torch
import transformers

from vlfix._lab.case import Unavailable
from vlfix._lab.models import Hardware, with_bf16_weights
from vlfix._lab.shrinking import randomise
from vlfix._lab.shrinking.configs import EOS
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.plan import LONGEST, Plan, adapters
from vlfix._lab.training import needing_a_kernel
from vlfix._seams.upstream import Module, Processor, Tensor


@dataclass
class Recorded:
    """The rows, the log-probs and the advantages are keyed by draw."""

    rows: dict[int, int] = field(default_factory=dict)
    rollout: dict[int, Tensor] = field(default_factory=dict)
    loss: dict[int, Tensor] = field(default_factory=dict)
    reference: dict[int, Tensor] = field(default_factory=dict)
    advantages: dict[int, float] = field(default_factory=dict)
    gradient: dict[str, Tensor] = field(default_factory=dict)
    batch_keys: frozenset[str] = frozenset()
    """Of the batch that the rollout returned, as `pixels` are."""
    pixels: dict[str, Tensor] = field(default_factory=dict)
    was_reentrant: bool = False
    """Some trainers switch to it after a rollout, whatever they were told."""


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


def trainer_for(plan: Plan, model: Module, processor: Processor, folder: str, **more: object) -> Any:
    cls, config = _classes(plan.trainer)
    fields = {each.name for each in dataclasses.fields(config)}
    draws = len(plan.rows) * (2 if plan.trainer in ("GRPO", "RLOO") else 1) // int(os.environ.get("WORLD_SIZE", 1))
    size = draws if plan.trainer == "OnlineDPO" else 2 - draws % 2
    settings: dict[str, Any] = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    settings |= {"bf16": plan.precision != "fp32"}
    settings |= {"use_cpu": Hardware.device == "cpu", "disable_tqdm": True, "remove_unused_columns": False}
    settings |= {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "temperature": 1.0, "top_k": 0}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": draws // size}
    settings |= {"num_generations": 2, "shuffle_dataset": False}
    # The experts' balancing loss is worked out, and kept out of the gradient.
    settings |= {"router_aux_loss_coef": 1e-20 * hasattr(model.config.get_text_config(), "output_router_logits")}
    settings |= {"max_completion_length": LONGEST, "max_new_tokens": LONGEST, "max_prompt_length": None}
    settings |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": plan.is_reentrant}}
    # The reference model's log-probs are judged, and kept out of the gradient.
    settings |= {"beta": 1e-12 * plan.has_reference} if plan.trainer in ("GRPO", "RLOO") else {}
    settings |= {"loss_type": "dr_grpo"} if plan.trainer == "GRPO" else {}
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # 4.x leaves the last trainer's choice here
    arguments = config(folder, **{name: value for name, value in settings.items() if name in fields} | plan.settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)

    class Scene:
        def reset(self, row: int, **_: object) -> object:
            return plan.media(row) or None

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [float(ids[0] ** 2 % 7 + ids[0] % 2 / 2) for ids in completion_ids]

    more |= {"teacher_model": plan.build()[0]} if plan.trainer == "Distillation" else {"reward_funcs": reward}
    more |= {"rollout_func": _own_rollout} if plan.source == "rollout_func" else {}
    more |= {"environment_factory": Scene} if plan.source == "environment" else {}
    more |= {"peft_config": adapters(model)} if plan.is_lora else {}
    cls = plan.subclass(cls) if plan.subclass else cls
    trainer = cls(model=model, args=arguments, train_dataset=_dataset(plan), processing_class=processor, **more)
    randomise(trainer.model, only="lora_")
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def run_around(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


class _Recorder(transformers.TrainerCallback):
    """It only looks on, and steers the rollout. The stock methods do the work."""

    def __init__(self, plan: Plan, trainer: Any, model: Module) -> None:
        self.seen, self._plan, self._model, self._steps = Recorded(), plan, model, []  # type: ignore[var-annotated]
        self._tokenizer, self._rank = trainer.processing_class.tokenizer, trainer.accelerator.process_index
        is_dpo = plan.trainer == "OnlineDPO"
        run_around(trainer, "training_step" if is_dpo else "_generate_and_score_completions", self._rollout)
        scoring = {"OnlineDPO": "_forward", "Distillation": "_get_last_hidden_state"}
        run_around(trainer, scoring.get(plan.trainer, "_get_per_token_logps_and_entropies"), self._scoring)
        for part in model.modules():  # some leave the sampling to their text model
            if hasattr(part, "_get_logits_processor"):
                run_around(part, "_get_logits_processor", self._steering)
        trainer.add_callback(self)

    def _script(self, draw: int) -> list[int]:
        return self._plan.spelling.ids(self._tokenizer, draw)

    def _steering(self, stock: Any, *args: Any, **kwargs: Any) -> object:
        def steer(_: Tensor, scores: Tensor) -> Tensor:
            step, steered = len(self._steps), scores.clone()
            self._steps.append(scores.float().log_softmax(-1))
            for place, draw in enumerate(self.seen.rows):
                script = self._script(draw)
                steered[place, script[min(step, len(script) - 1)]] = 1e4
                if step == len(script) - 1:
                    self.seen.rollout[draw] = torch.stack([self._steps[s][place, t] for s, t in enumerate(script)])
            return steered

        return transformers.LogitsProcessorList([steer, *stock(*args, **kwargs)])

    def _rollout(self, stock: Any, *args: Any) -> object:
        is_dpo = self._plan.trainer == "OnlineDPO"
        rows = [int(row) for row in args[1]["row"]] * 2 if is_dpo else [row["row"] for row in args[0]]
        self.seen.rows = dict(enumerate(rows, self._rank * len(rows)))
        batch = stock(*args)
        if not isinstance(batch, dict):  # online DPO returns its loss
            return batch
        self.seen.batch_keys = frozenset(batch)
        tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
        self.seen.pixels = {name: value for name, value in tensors.items() if "pixel" in name or name == "images"}
        for place, draw in enumerate(self.seen.rows):
            if "advantages" in batch:
                self.seen.advantages[draw] = float(batch["advantages"][place])
            if "ref_per_token_logps" in batch:
                self.seen.reference[draw] = batch["ref_per_token_logps"][place, : len(self._script(draw))]
        return batch

    def _scoring(self, stock: Any, model: Module, *args: Any, **kwargs: Any) -> object:
        result = stock(model, *args, **kwargs)
        if not torch.is_grad_enabled():
            return result
        logps = (result[0] if isinstance(result, tuple) else result).detach()
        completions = args[2] if self._plan.trainer == "OnlineDPO" else args[0][:, -logps.shape[1] :]
        if logps.ndim == 3:  # hidden states
            scores = self._model.get_output_embeddings()(logps).detach().log_softmax(-1)
            logps = scores.gather(2, completions[..., None])[..., 0]
        for ids, row_logps in zip(completions.tolist(), logps, strict=True):
            draw = ord(self._tokenizer.decode(ids[0]).strip()) - ord("A")
            self.seen.loss[draw] = row_logps[: len(self._script(draw))]
        return result

    def on_pre_optimizer_step(self, *_: object, model: Module, **__: object) -> None:
        functions = [vars(part).get("_gradient_checkpointing_func") for part in model.modules()]
        self.seen.was_reentrant = any(getattr(each, "keywords", {}).get("use_reentrant") for each in functions)
        self.seen.gradient = {name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None}


def take_step(plan: Plan, prepare: Callable[[Any], object] = lambda _: None) -> Recorded:
    """Takes the plan's step, and records it. `prepare` gets the trainer before it starts."""
    model, processor = plan.build()
    processor = with_tool_calls(processor) if plan.source == "environment" else processor
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if plan.has_reference and not plan.is_lora:  # the trainer loads it from where the policy came from
            model.save_pretrained(folder)
            folders = [folder]
            if torch.distributed.is_initialized():  # newer releases save on the first rank only
                torch.distributed.broadcast_object_list(folders)
            model.config._name_or_path = folders[0]
        model = (with_bf16_weights(model) if plan.precision == "bf16" else model).to(Hardware.device)
        with plan.conditions(model) as model, needing_a_kernel():
            trainer = trainer_for(plan, model, processor, folder)
            recorder = _Recorder(plan, trainer, model)
            prepare(trainer)
            trainer.train()
    return recorder.seen
