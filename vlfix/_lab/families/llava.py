"""LLaVA."""

import transformers

from vlfix._lab.families.parts import IMAGE, PAD, PATCH, TILE, Family, text_settings, tower_settings
from vlfix._lab.families.text import chat_template, spelling_tokenizer


def _settings() -> dict[str, object]:
    tower = tower_settings(model_type="clip_vision_model", patch_size=2 * PATCH)
    parts = {"text_config": text_settings(model_type="llama"), "vision_config": tower}
    return parts | {"image_token_index": IMAGE, "image_seq_length": 4, "vision_feature_layer": -1, "pad_token_id": PAD}


def _processor(_: Family) -> object:
    sizes = {"size": {"shortest_edge": TILE}, "crop_size": {"height": TILE, "width": TILE}}
    return transformers.LlavaProcessor(
        image_processor=transformers.CLIPImageProcessor(**sizes),
        tokenizer=spelling_tokenizer("<image>"),
        patch_size=2 * PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("<image>"),
    )


FAMILIES = [Family("llava", "Llava", _settings(), _processor, also=("main",))]
