"""The probe of missing-pad-id."""

from collections.abc import Iterator

import torch
import transformers

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import FIRST_WORD, RELEASE, text_settings


def text_model(**more: object) -> torch.Tensor:
    """Returns Qwen3-VL-MoE's hidden states, whose config names a pad token only if `more` does."""
    settings = {name: value for name, value in text_settings().items() if name != "pad_token_id"}
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    settings |= {"head_dim": 8, "moe_intermediate_size": 8, "num_experts": 2, "num_experts_per_tok": 1}
    torch.manual_seed(0)
    config = transformers.Qwen3VLMoeTextConfig(**settings, rope_parameters=rotary, **more)
    return transformers.Qwen3VLMoeTextModel(config)(torch.arange(FIRST_WORD, FIRST_WORD + 4)[None]).last_hidden_state


def _without_a_pad_token(_: str) -> float:
    return gap(text_model(), text_model(pad_token_id=None))


def cases() -> Iterator[Case]:
    if RELEASE >= (5,):
        yield case(_without_a_pad_token, "qwen3_vl_moe")
