"""The probe of flash-window. It uses the stand-in for the kernels."""

from collections.abc import Iterator

import torch
import transformers

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.case import Case, case, gap
from vlfix._lab.models import Hardware
from vlfix._lab.shrinking import randomise
from vlfix._lab.stand_ins.flash import flash_attention


def window_error(decoder: str, length: int = 12) -> float:
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 4, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(decoder, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    model, ids = randomise(model).eval().to(Hardware.device), torch.arange(1, 1 + length, device=Hardware.device)[None]
    right = model(ids, use_cache=False)[0]
    with flash_attention(model, takes_fp32=True):
        return gap(model(ids, use_cache=False)[0], right)


def cases() -> Iterator[Case]:
    decoders = ["mistral"] + ["cohere2"] * (not is_loaded_within("transformers", "==5.4.0"))  # which refuses its config
    for decoder in decoders if is_loaded_within("transformers", ">=4.50") else ():
        yield case(window_error, decoder)
