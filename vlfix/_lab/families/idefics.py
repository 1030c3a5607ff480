"""Idefics2, Idefics3 and SmolVLM."""

import inspect

from vlfix._lab.families.parts import IMAGE, PAD, TILE, WIDTH, Family, text_settings, tower_settings
from vlfix._lab.families.text import chat_template, spelling_tokenizer


def _idefics2() -> dict[str, object]:
    heads = {"resampler_n_heads": 2, "resampler_head_dim": 8, "num_key_value_heads": 1}
    resampler = {"hidden_size": WIDTH, "resampler_n_latents": 4, "resampler_depth": 1, **heads}
    parts = {
        "text_config": text_settings(model_type="mistral"),
        "vision_config": tower_settings(),
        "perceiver_config": resampler,
    }
    return parts | {"image_token_id": IMAGE}


def _idefics3() -> dict[str, object]:
    parts = {"text_config": text_settings(model_type="llama"), "vision_config": tower_settings()}
    return parts | {"image_token_id": IMAGE, "pad_token_id": PAD, "scale_factor": 2}


def _processor(family: Family) -> object:
    rows = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = spelling_tokenizer("<image>", "<video>", "<fake_token_around_image>", "<global-img>", *rows)
    sizes = {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}}
    parts = {"image_processor": family.part("ImageProcessor")(**sizes), "tokenizer": tokenizer}
    if "video_processor" in inspect.signature(family.part("Processor")).parameters:
        parts["video_processor"] = family.part("VideoProcessor")()
    return family.part("Processor")(**parts, image_seq_len=4, chat_template=chat_template("<image>"))


FAMILIES = [
    Family("idefics2", "Idefics2", _idefics2()),
    Family("idefics3", "Idefics3", _idefics3(), _processor, also=("main",)),
    Family("smolvlm", "SmolVLM", _idefics3(), _processor, also=("main",)),
]
