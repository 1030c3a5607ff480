"""The probe of tied-merge."""

import importlib.util
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from vlfix._lab import families
from vlfix._lab.case import Case, case, gap
from vlfix._lab.models import logits, noise, randomise_weights
from vlfix._lab.samples import ImageGrid, sample
from vlfix._seams.upstream import Module

_ADAPTERS: dict[str, dict[str, Any]] = {
    "head": {"target_modules": ["lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "saved-head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
}


def with_a_tied_head(family: str) -> Module:
    config = families.config(family)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    return randomise_weights(families.part(family, "ForConditionalGeneration")._from_config(config)).eval()


@torch.no_grad()
def merge_error(family: str, **adapter: Any) -> float:
    import peft

    base, batch = with_a_tied_head(family), sample(family, [2, ImageGrid(), 3]).inputs
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **adapter)).eval()
    for name, weight in model.named_parameters():
        weight += 0.1 * noise(*weight.shape, seed=name) * weight.requires_grad
    trained = logits(model, batch)
    with tempfile.TemporaryDirectory() as folder:
        model.merge_and_unload().save_pretrained(folder)
        return gap(logits(base.from_pretrained(folder), batch), trained)


def _merged_and_loaded(family: str, adapter: str) -> float:
    return merge_error(family, **_ADAPTERS[adapter])


def cases() -> Iterator[Case]:
    for family in families.present("qwen2_vl", "gemma3") if importlib.util.find_spec("peft") else ():
        for adapter in _ADAPTERS:
            yield case(_merged_and_loaded, family, adapter)
