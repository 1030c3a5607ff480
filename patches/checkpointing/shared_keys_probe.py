"""The probe of shared-keys."""

from collections.abc import Iterator

import torch
import transformers

from vlfix._lab.case import Case, case, gap, relative_gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import FIRST_WORD, VOCABULARY, text_settings
from vlfix._lab.models import Hardware, backward, enable_checkpointing, logits, randomise_weights


def _without_a_cache(family: str, mode: str) -> float:
    """Measures a forward without a KV cache against one with it, as the rollout has."""
    sizes = {"head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    if family == "gemma3n":
        sizes |= {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4}  # type: ignore[dict-item]
    prefix = family.capitalize()
    config = getattr(transformers, f"{prefix}TextConfig")(**text_settings(**sizes, **layers))
    model = randomise_weights(getattr(transformers, f"{prefix}ForCausalLM")(config)).to(Hardware.device)
    batch = {"input_ids": torch.arange(FIRST_WORD, FIRST_WORD + 14).view(2, 7)}
    right = logits(model.eval(), batch, use_cache=True)
    right_gradient = backward(model, right)
    if mode != "plain":
        enable_checkpointing(model, reentrant=mode == "reentrant")
    found = logits(model.train(), batch)
    return max(gap(found, right), relative_gap(backward(model, found), right_gradient))


def cases() -> Iterator[Case]:
    for family in present("gemma3n", "gemma4"):
        for mode in ("plain", "checkpointed"):
            yield case(_without_a_cache, family, mode)
