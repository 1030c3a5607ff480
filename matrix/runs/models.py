"""A run's tiny model, saved as a checkpoint so that it is loaded as a real one is."""

import copy
import dataclasses
import functools
import re
import tempfile
from typing import Any

import torch
import transformers

from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import randomise, tiny
from vlfix._lab.shrinking.hints import HINTS, Hints
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.answers import with_answers
from vlfix._seams.upstream import Module, Processor

from .rows import CALL
from .settings import Run

_SCRATCH = tempfile.TemporaryDirectory(prefix="vlfix-")
HAS_EARLY_DPO = has_trl("<0.29")
"""That one ends each answer itself. This is read before a run can hide its release."""
_TOWER = re.compile(r"visual|vision_(tower|model)")


@functools.cache
def _saved(family: str, is_tied: bool, is_teacher: bool, uses_every_expert: bool) -> tuple[str, Processor]:
    hints = HINTS.get(family, Hints())
    changes: dict[str, Any] = dict.fromkeys(("tie_word_embeddings", "text.tie_word_embeddings"), is_tied)
    changes |= {"text.num_experts_per_tok": 4} if uses_every_expert else {}
    model, processor = tiny(family, dataclasses.replace(hints, config=hints.config | changes))
    if (model.get_input_embeddings().weight is model.get_output_embeddings().weight) != is_tied:
        raise ValueError(f"{family} ignores tie_word_embeddings")
    processor.tokenizer.add_tokens(list(CALL))
    for attention in [
        part for part in model.modules() if getattr(part, "scaling", None) == 1 and "q_norm" in part._modules
    ]:
        # Gemma 4 leaves this scale to its norm. Without it, rounding alone moves the tiny tower's gradient by a fifth.
        attention.q_norm.weight.data *= len(attention.q_norm.weight) ** -0.5
    for weight in model.parameters():
        # Values that bf16 can hold, so that a cast of the weights is no part of a step.
        weight.data = (weight.data * (0.8 if is_teacher and weight.ndim > 1 else 1)).bfloat16().float()
    model.save_pretrained(folder := tempfile.mkdtemp(dir=_SCRATCH.name))
    return folder, processor


def checkpoint(run: Run, is_teacher: bool = False) -> tuple[str, Processor]:
    """Call it before the ranks start: on transformers 5, only the first would write the files."""
    # In half precision, rounding sends some tokens to other experts, which would drown any fault.
    return _saved(run.family, run.head == "tied", is_teacher, run.family.endswith("moe") and run.precision != "fp32")


def loading_options(run: Run) -> dict[str, Any]:
    dtype = torch.bfloat16 if run.precision == "bf16" else torch.float32
    return {"dtype": dtype, "attn_implementation": "eager" if run.attention == "eager" else "sdpa"}


def load(run: Run, is_teacher: bool = False) -> Module:
    folder, _ = checkpoint(run, is_teacher)
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **loading_options(run))


def processor_of(run: Run) -> Processor:
    processor = copy.deepcopy(checkpoint(run)[1])
    processor.tokenizer.padding_side = run.side
    if run.tools != "no":
        return with_tool_calls(processor)
    return processor if run.is_online else with_answers(processor, run.trainer != "DPO" or not HAS_EARLY_DPO)


@functools.cache
def _linear_layers(folder: str) -> list[str]:
    modules = transformers.AutoModelForImageTextToText.from_pretrained(folder).named_modules()
    return [name for name, module in modules if isinstance(module, torch.nn.Linear) and "audio" not in name]


def lora_config(run: Run) -> Any:
    import peft

    wanted = re.compile(r"\.\d+\..*(q_proj|v_proj|qkv|up_proj)(\.linear)?$")
    names = filter(wanted.search, _linear_layers(checkpoint(run)[0]))
    return peft.LoraConfig(r=4, target_modules=[n for n in names if run.adapter == "all" or not _TOWER.search(n)])


def set_up(run: Run, model: Module) -> Module:
    """Freezes the tower, or gives a new adapter the weights of one that has learnt something."""
    for name, weight in randomise(model, only="lora_").named_parameters():
        if "lora_" in name:
            weight.data = weight.data.bfloat16().to(weight.dtype)
        elif run.tower == "frozen" and _TOWER.search(name):
            weight.requires_grad_(False)
    return model
