"""The probe of left-padding."""

from collections.abc import Iterator

import torch
import transformers

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import FIRST_WORD, PAD, text_settings
from vlfix._lab.models import Hardware, build, logits, randomise_weights
from vlfix._lab.steps.batches import batch_error


def _padded_text(family: str, rows: int) -> float:
    if family == "lfm2":
        config = transformers.Lfm2Config(**text_settings(layer_types=["conv", "full_attention"]))
        model = randomise_weights(transformers.Lfm2ForCausalLM(config)).to(Hardware.device)
    else:
        model = build(family)
    ids = torch.tensor([[PAD, PAD, *range(FIRST_WORD, FIRST_WORD + 5)]] * rows)
    right = logits(model.eval(), {"input_ids": ids[:, 2:]})
    return gap(logits(model, {"input_ids": ids, "attention_mask": (ids != PAD).long()})[:, 2:], right)


def _past_the_first_step_of_a_scale(family: str) -> float:
    if family == "llama4_text":
        changes = {
            "floor_scale": 4,
            "attn_scale": 1.0,
            "no_rope_layers": [1, 0],
            "intermediate_size_mlp": 32,
            "moe_layers": [],
        }
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "original_max_position_embeddings": 4}
        changes = {"rope_parameters": rope | {"llama_4_scaling_beta": 1.0}}
    config = transformers.AutoConfig.for_model(family, **text_settings(head_dim=12, **changes))
    model = randomise_weights(transformers.AutoModelForCausalLM.from_config(config)).to(Hardware.device).eval()
    ids = torch.tensor([[PAD, PAD, *range(FIRST_WORD, FIRST_WORD + 9)]] * 2)
    right = logits(model, {"input_ids": ids[:, 2:]})
    return gap(logits(model, {"input_ids": ids, "attention_mask": (ids != PAD).long()})[:, 2:], right)


def cases() -> Iterator[Case]:
    for family in present("lfm2", "qwen3_5"):
        for rows in (1, 2):
            yield case(_padded_text, family, rows)
    for family in [family for family in ("llama4_text", "ministral3") if family in transformers.CONFIG_MAPPING]:
        yield case(_past_the_first_step_of_a_scale, family)
    for family in present("mistral_large4"):
        yield case(batch_error, family, "s w")
