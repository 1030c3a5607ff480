"""Runs a plan's step through the stock trainer, and records what its rollout and its loss computed."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from vlfix._lab.installed_trl import needing_a_kernel
from vlfix._lab.models import Hardware, with_bf16_weights
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.plan import LONGEST, Plan
from vlfix._lab.steps.trainers import trainer_for
from vlfix._seams.upstream import Module, Tensor


@dataclass
class Recorded:
    """The rows, the log-probs and the advantages are keyed by draw."""

    rows: dict[int, int] = field(default_factory=dict)
    rollout: dict[int, Tensor] = field(default_factory=dict)
    loss: dict[int, Tensor] = field(default_factory=dict)
    reference: dict[int, Tensor] = field(default_factory=dict)
    advantages: dict[int, float] = field(default_factory=dict)
    micro_batches: list[list[int]] = field(default_factory=list)
    """The draws in each."""
    gradient: dict[str, Tensor] = field(default_factory=dict)
    """That of the last optimizer step."""
    batch_keys: frozenset[str] = frozenset()
    """Of the batch that the rollout returned, as `pixels` are."""
    pixels: dict[str, Tensor] = field(default_factory=dict)
    was_reentrant: bool = False
    """Some trainers switch to it after a rollout, whatever they were told."""


def run_around(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


class StepRecorder(transformers.TrainerCallback):
    """It only looks on, and steers the rollout. The stock methods do the work."""

    def __init__(self, plan: Plan, trainer: Any, model: Module) -> None:
        self.seen, self._plan, self._model, self._steps = Recorded(), plan, model, []  # type: ignore[var-annotated]
        self._tokenizer, self._rank = trainer.processing_class.tokenizer, trainer.accelerator.process_index
        is_dpo = plan.trainer == "OnlineDPO"
        run_around(trainer, "training_step" if is_dpo else "_generate_and_score_completions", self._rollout)
        trainer.add_callback(self)
        if not plan.is_steered:
            return
        scoring = {"OnlineDPO": "_forward", "Distillation": "_get_last_hidden_state"}
        run_around(trainer, scoring.get(plan.trainer, "_get_per_token_logps_and_entropies"), self._scoring)
        for part in model.modules():  # some leave the sampling to their text model
            if hasattr(part, "_get_logits_processor"):
                run_around(part, "_get_logits_processor", self._steering)

    def _script(self, draw: int) -> list[int]:
        return self._plan.spelling.ids(self._tokenizer, draw)

    def _steering(self, stock: Any, *args: Any, **kwargs: Any) -> object:
        longest = self._plan.settings.get("max_completion_length", LONGEST)

        def steer(_: Tensor, scores: Tensor) -> Tensor:
            step, steered = len(self._steps), scores.clone()
            self._steps.append(scores.float().log_softmax(-1))
            for place, draw in enumerate(self.seen.rows):
                script = self._script(draw)
                steered[place, script[min(step, len(script) - 1)]] = 1e4
                if step == min(len(script), longest) - 1:
                    drawn = zip(self._steps, script, strict=False)
                    self.seen.rollout[draw] = torch.stack([logps[place, token] for logps, token in drawn])
            if self._plan.favourite is not None and step == longest - 1:
                steered[0, self._plan.favourite] = 2e4
            return steered

        return transformers.LogitsProcessorList([steer, *stock(*args, **kwargs)])

    def _rollout(self, stock: Any, *args: Any) -> object:
        is_dpo = self._plan.trainer == "OnlineDPO"
        rows = [int(row) for row in args[1]["row"]] * 2 if is_dpo else [row["row"] for row in args[0]]
        self.seen.rows = dict(enumerate(rows, self._rank * len(rows)))
        self._steps.clear()
        batch = stock(*args)
        if not isinstance(batch, dict) or not self._plan.is_steered:  # online DPO returns its loss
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
        draws = [ord(self._tokenizer.decode(ids[0]).strip()) - ord("A") for ids in completions.tolist()]
        self.seen.micro_batches.append(draws)
        for draw, row_logps in zip(draws, logps, strict=True):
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
            recorder = StepRecorder(plan, trainer, model)
            prepare(trainer)
            trainer.train()
    return recorder.seen
