"""Takes a run as a user's script would, and returns the weights that it ends with."""

import contextlib
import dataclasses
import re
import tempfile
from typing import Any
from unittest import mock

import datasets
import numpy
import torch
import transformers
import trl

import vlfix
from vlfix import _summary
from vlfix._lab.case import forget_the_last_precision
from vlfix._lab.models import Hardware
from vlfix._lab.stand_ins import cards, flash, sharding
from vlfix._seams.upstream import Trainer

from . import models, next_release, rows, steering
from .settings import Run
from .subclasses import put_a_copy_in_trls_place, subclass_for

DPO_BETA = 0.1


@dataclasses.dataclass
class Trained:
    weights: dict[str, numpy.ndarray]
    drawn: steering.Drawn
    acted: list[str]
    """The fixes that changed something."""
    credited: list[str]
    """The silent faults that the closing lines name."""
    has_rounded_frequencies: bool


def longest_completion(run: Run) -> int:
    return 6 if run.tools == "no" else 600


def rate(run: Run) -> float:
    if run.loss == "dr_grpo":  # it divides by the longest completion, and with tools would move only the last bits
        return 0.05 * longest_completion(run) / 6
    # RLOO's ratio is that of a whole completion. Unclipped, a larger step takes it to e^10, and one sample decides all.
    return 0.002 if run.trainer == "RLOO" and run.iterations == "2" and run.precision != "fp32" else 0.05


def momentum(run: Run) -> float:
    """With it, a resume must bring the optimizer's state back too."""
    return 0.5 if run.steps == "resumed" else 0.0


def clip_range(run: Run) -> float:
    """In half precision, rounding would decide on which side of the edge a token lies."""
    return 0.2 if run.precision == "fp32" else 1e3


def _arguments(run: Run, folder: str) -> Any:
    size = rows.micro_batch_size(run)
    chosen: dict[str, Any] = {
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 1,
        "max_steps": run.step_count,
    }
    chosen |= {"optim": "sgd", "learning_rate": rate(run), "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    chosen |= {"per_device_train_batch_size": size, "average_tokens_across_devices": True, "shuffle_dataset": False}
    chosen["gradient_accumulation_steps"] = rows.ROWS_IN_A_STEP * run.group // run.rank_count // size
    chosen |= {"save_strategy": "steps" if run.steps == "resumed" else "no", "save_steps": 1}
    chosen |= {"use_cpu": run.ranks != "device_map" and Hardware.device == "cpu", "bf16": run.precision != "fp32"}
    chosen |= sharding.arguments(run.ranks, chosen["bf16"], run.saves == "shards") if run.rank_count > 1 else {}
    chosen |= {"max_length": None, "max_prompt_length": None, "router_aux_loss_coef": float(run.balancing)}
    chosen |= {"pad_to_multiple_of": None if run.multiple == "no" else int(run.multiple)}
    chosen["remove_unused_columns"] = False
    chosen["gradient_checkpointing"] = run.checkpointing != "off"
    if run.checkpointing in ("plain", "reentrant"):
        chosen["gradient_checkpointing_kwargs"] = {"use_reentrant": run.checkpointing == "reentrant"}
    if run.evaluates == "yes":
        chosen |= {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
    if run.loading == "name":
        chosen["model_init_kwargs"] = models.loading_options(run)
    if run.is_online:
        chosen |= {"max_completion_length": longest_completion(run), "temperature": float(run.temperature)}
        chosen["ds3_gather_for_generation"] = run.gathers == "yes"
    if run.group > 1:
        chosen |= {"num_generations": run.group, "num_iterations": int(run.iterations), "beta": float(run.beta)}
        chosen |= {"loss_type": run.loss, "scale_rewards": "none", "epsilon": clip_range(run)}
    elif not run.is_online:
        chosen["beta"] = DPO_BETA
    config = getattr(trl, f"{run.trainer}Config")
    return config(folder, **{name: value for name, value in chosen.items() if name in config.__dataclass_fields__})


def _trainer(run: Run, folder: str, stack: contextlib.ExitStack, drawn: steering.Drawn) -> Any:
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # a resumed run is a new process
    model: Any = models.load(run) if run.loading == "object" else models.checkpoint(run)[0]
    more: dict[str, Any] = {"teacher_model": models.load(run, is_teacher=True)} if run.trainer == "Distillation" else {}
    if run.trainer == "DPO" and run.ranks == "zero3" and run.adapter == "no" and models.HAS_EARLY_DPO:
        more["ref_model"] = models.load(run)  # it asks for one
    more |= {"peft_config": models.lora_config(run)} if run.adapter != "no" else {}
    more |= {"reward_funcs": steering.reward_for(run)} if run.group > 1 else {}
    more |= {"tools": [steering.tool_for(run)]} if run.tools != "no" else {}
    files = tempfile.mkdtemp(dir=folder)
    more["train_dataset"] = rows.dataset(run, files, rows.ROWS_IN_A_STEP * run.step_count)
    more |= {"eval_dataset": rows.dataset(run, files, rows.ROWS_IN_A_STEP)} if run.evaluates == "yes" else {}
    if run.ranks == "device_map":
        stack.enter_context(mock.patch.object(transformers.training_args, "is_torch_bf16_gpu_available", lambda: True))
        for each in filter(None, (model, more.get("teacher_model"))):
            stack.enter_context(cards.on_cards(each, cards.LAYOUTS["7B on 8 GPUs"]))
    # KTO shuffles its rows whatever it is told, and the reference must know which of them meet.
    stack.enter_context(mock.patch.object(datasets.Dataset, "shuffle", lambda unshuffled, **_: unshuffled))
    cls = subclass_for(run, getattr(trl, f"{run.trainer}Trainer"))
    trainer = cls(model=model, args=_arguments(run, folder), processing_class=models.processor_of(run), **more)
    models.set_up(run, trainer.model)
    trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {"lr": rate(run), "momentum": momentum(run)}
    if run.attention == "flash":
        bare = trainer.model.get_base_model() if run.adapter != "no" else trainer.model
        stack.enter_context(flash.flash_attention(bare, takes_fp32=run.precision == "fp32"))
    if run.is_online:
        steering.Steering(run, trainer, drawn)
    else:
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    return trainer


def _trained_weights(trainer: Trainer) -> dict[str, numpy.ndarray]:
    """Returns them whole and by their plain names. DeepSpeed trains an fp32 copy of a bf16 weight."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    def whole(weight: Any) -> numpy.ndarray:
        if trainer.is_deepspeed_enabled:
            from deepspeed.utils import safe_get_full_fp32_param

            weight = safe_get_full_fp32_param(weight)
        return getattr(weight, "full_tensor", weight.detach)().detach().float().cpu().clone().numpy()

    for module in trainer.model.modules():  # after an evaluation, FSDP2 leaves rounded copies in some weights' places
        if isinstance(module, FSDPModule):
            module.reshard()
    with FullyShardedDataParallel.summon_full_params(trainer.model_wrapped):
        weights = [pair for pair in trainer.model.named_parameters() if pair[1].requires_grad]
        return {re.sub(r"_\w+_wrapped_module\.", "", name): whole(weight) for name, weight in weights}


class _Interruption(transformers.TrainerCallback):
    def on_save(self, _: object, __: object, control: Any, **___: object) -> None:
        control.should_training_stop = True


def train(run: Run, is_patched: bool, folder: str) -> Trained:
    """Call it in a process of its own, or on each of two ranks."""
    forget_the_last_precision()
    if run.subclass == "rebuilt":
        put_a_copy_in_trls_place(run)
    next_release.become(run)
    if is_patched:
        vlfix.apply(speedups=run.speedups == "yes", verify=run.verify == "yes")
    drawn: steering.Drawn = {}
    if run.steps == "resumed":
        with contextlib.ExitStack() as stack:
            trainer = _trainer(run, folder, stack, drawn)
            trainer.add_callback(_Interruption())
            trainer.train()
        trainer.accelerator.wait_for_everyone()
    with contextlib.ExitStack() as stack:
        trainer = _trainer(run, folder, stack, drawn)
        with mock.patch.object(_summary, "announce") as closing:
            trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-1" if run.steps == "resumed" else None)
        credited = re.findall(r"(?m)^  (\S+) \(", "\n".join(said.args[0] for said in closing.call_args_list))
        acted = [each.id for each in vlfix.status().faults if each.acted] if is_patched else []
        frequencies = [buffer for name, buffer in trainer.model.named_buffers() if name.endswith("inv_freq")]
        are_rounded = any(buffer.element_size() < 4 for buffer in frequencies)
        return Trained(_trained_weights(trainer), drawn, acted, credited, are_rounded)
