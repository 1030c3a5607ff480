"""A family's checkpoint, adapter and batch. The first release that has the family makes them."""

import dataclasses
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import save_file

from vlfix._lab.shrinking import randomise, tiny
from vlfix._lab.shrinking.hints import HINTS, Hints
from vlfix._lab.steps.plan import noise_image

_TIED = {"tie_word_embeddings": True, "text.tie_word_embeddings": True}
_UNTIED = dict.fromkeys(_TIED, False)
OPTIONS: dict[str, dict[str, Any]] = {
    "llava": {"vision_feature_layer": -2} | _UNTIED,
    "qwen2_5_vl": {"tie_word_embeddings": True, "vision.tokens_per_second": 2, "sliding_window": 32768}
    | {"image_token_id": 0, "video_token_id": 0},  # its first release leaves these to a checkpoint
    "gemma3": {"text.rope_scaling": {"rope_type": "linear", "factor": 8.0}, "text.sliding_window_pattern": 2},
    "smolvlm": {"text.rope_theta": 1e5} | _UNTIED,
    "mistral3": {"text.rope_theta": 1e9, "text.sliding_window": None, "vision.hidden_act": "silu"} | _UNTIED,
    "internvl": {"text.rope_scaling": {"rope_type": "dynamic", "factor": 2.0}} | _UNTIED,
    "qwen3_vl": {"text.rope_scaling.mrope_interleaved": True} | _TIED,
    "qwen3_vl_moe": {"text.rope_scaling.mrope_interleaved": True, "text.norm_topk_prob": True} | _UNTIED,
    "qwen3_5": {"text.rope_parameters.mrope_interleaved": True} | _TIED,
    "gemma4": {"text.final_logit_softcapping": 30.0, "text.use_double_wide_mlp": True}
    | {"vision.use_clipped_linears": True, "text.use_bidirectional_attention": "vision"},
}
"""What released configs turn on, in the words of each family's first release."""
_ADAPTED = {"gemma4": r".*(language_model.*\.[qv]_proj|[qv]_proj\.linear)"}  # its tower wraps each linear layer
_QUESTIONS = ("Say all that you see", "Hi")
ANSWER = "Axyz"


def images() -> list[list[object]]:
    return [[noise_image(0, (64, 64))], [noise_image(1, (192, 64))]]


def make(family: str, folder: Path) -> None:
    hints = HINTS.get(family, Hints())
    like = "idefics3" if family == "smolvlm" else hints.like  # its first release names no processor for it
    model, processor = tiny(family, dataclasses.replace(hints, like=like, config=hints.config | OPTIONS[family]))
    turns = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]}] for q in _QUESTIONS]
    texts = [processor.apply_chat_template(each, add_generation_prompt=True, tokenize=False) + ANSWER for each in turns]
    batch = processor(text=texts, images=images(), padding=True, add_special_tokens=False, return_tensors="pt")
    pixels = processor.image_processor(images(), return_tensors="pt")["pixel_values"]
    model.save_pretrained(folder / "weights")
    processor.image_processor.save_pretrained(folder / "weights")
    config = peft.LoraConfig(r=4, target_modules=_ADAPTED.get(family, ["q_proj", "v_proj", "qkv"]))
    randomise(peft.get_peft_model(model, config), only="lora_").save_pretrained(folder / "adapter")
    save_file({"pixels": pixels.contiguous()}, folder / "pixels.safetensors")
    save_file({name: value.contiguous() for name, value in batch.items()}, folder / "batch.safetensors")
