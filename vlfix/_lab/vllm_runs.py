"""GRPO steps on a tiny model through real vLLM. An engine takes over its process, so each run needs one of its own."""

import contextlib
import copy
import functools
import importlib.util
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from vlfix._lab.case import Case, as_distance, case
from vlfix._lab.models import Hardware
from vlfix._lab.ranks import in_a_process
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.configs import EOS, VOCABULARY
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.trainers import trainer_for

_SCRATCH = tempfile.TemporaryDirectory(prefix="vlfix-")
ONLY_BYTES = dict.fromkeys(range(EOS + 1, VOCABULARY), -100.0)


@functools.cache
def checkpoint(family: str) -> str:
    """Saves a checkpoint with what vLLM relies on in the released ones, and a default config lacks."""
    (model, processor), folder = copy.deepcopy(tiny(family)), f"{_SCRATCH.name}/{family}"
    if family == "gemma3":
        processor.tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    if family == "qwen3_vl":
        model.config.text_config.rope_parameters["mrope_interleaved"] = True
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    weights = load_file(path := f"{folder}/model.safetensors")
    flattened = re.compile(r"^vision_tower\.(?!vision_model)")
    renamed = {flattened.sub("vision_tower.vision_model.", key): value.clone() for key, value in weights.items()}
    save_file(renamed, path, {"format": "pt"})
    return folder


@functools.cache
def _engine(**options: object) -> object:
    """Builds an engine that returns raw log-probs, so that a logit bias does not count as a gap."""
    from vllm import LLM

    exact = {"dtype": "float32", "enforce_eager": True, "logprobs_mode": "raw_logprobs"}
    return LLM(**options | exact, limit_mm_per_prompt={"image": 3, "video": 0})


@contextlib.contextmanager
def exact_engines() -> Iterator[None]:
    """Makes TRL build its engines with the settings of `_engine`, for which it has no argument."""
    with mock.patch("trl.generation.vllm_generation.LLM", _engine):
        yield


def _with_causal_images(_: object, args: Any, kwargs: dict[str, Any]) -> object:
    """Makes images causal on both sides, since vLLM's attention for a CPU cannot make them two-way."""
    return args, kwargs | {"token_type_ids": kwargs["input_ids"] * 0}


def vllm_trainer(plan: Plan, edit: Callable[[Any, Any], object] = lambda *_: None) -> object:
    """Builds a trainer that samples with vLLM. `edit` gets the model and the processor, as they were loaded."""
    folder = checkpoint(plan.family)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if plan.family == "gemma3" and Hardware.device == "cpu":
        model.register_forward_pre_hook(_with_causal_images, with_kwargs=True)
    edit(model, processor)
    settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 1024}
    settings |= {"generation_kwargs": {"logit_bias": ONLY_BYTES}, "per_device_train_batch_size": 4}
    plan.settings.update(settings | {"gradient_accumulation_steps": 1} | plan.settings)
    with exact_engines():
        return trainer_for(plan, model.to(Hardware.device), processor, _SCRATCH.name)


def sampling_gaps(trainer: Any) -> list[Any]:
    """Trains, and gives for each rollout the trainer's log-probs less vLLM's, for every sampled token."""
    gaps, stock = [], trainer._generate_and_score_completions

    def rollout(rows: Any) -> Any:
        batch = stock(rows)
        ids, mask = (torch.cat([batch[f"prompt_{p}"], batch[f"completion_{p}"]], 1) for p in ("ids", "mask"))
        ours = batch.get("old_per_token_logps")
        if ours is None:
            known = ("pixel", "image", "num_tiles", "token_type_ids")
            media = {name: value for name, value in batch.items() if any(word in name for word in known)}
            with torch.no_grad():
                kept = batch["completion_ids"].shape[1]
                ours = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, kept, **media)[0]
        is_sampled = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        gaps.append((ours - batch["sampling_per_token_logps"])[is_sampled])
        return batch

    trainer._generate_and_score_completions = rollout
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return gaps


def worst_gap(trainer: Any) -> float:
    return as_distance(torch.cat(sampling_gaps(trainer)).abs().max())


def vllm_cases(measure: Callable[..., float], *families: str) -> list[Case]:
    """Returns the cases, or none without vLLM."""
    name = measure.__name__.strip("_").replace("_", "-")

    def apart(family: str) -> float:
        return float(in_a_process(functools.partial(measure, family)))

    return [case(apart, family, name=name) for family in families if importlib.util.find_spec("vllm")]
