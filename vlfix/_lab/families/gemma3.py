"""Gemma3."""

import transformers

from vlfix._lab.families.parts import CLOSE, IMAGE, OPEN, TILE, Family, text_settings, tower_settings
from vlfix._lab.families.text import chat_template, spelling_tokenizer


def _settings() -> dict[str, object]:
    text = text_settings(head_dim=24, query_pre_attn_scalar=24, sliding_window=256, sliding_window_pattern=2)
    markers = {"image_token_index": IMAGE, "boi_token_index": OPEN, "eoi_token_index": CLOSE}
    return {
        "text_config": text,
        "vision_config": tower_settings(vision_use_head=False),
        "mm_tokens_per_image": 4,
        **markers,
    }


def _processor(_: Family) -> object:
    """Builds the processor. As in the real one, both the template and the tokenizer write a BOS."""
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    image, opening, closing = named.values()
    return transformers.Gemma3Processor(
        image_processor=transformers.Gemma3ImageProcessor(size={"height": TILE, "width": TILE}),
        tokenizer=spelling_tokenizer(image, "<video>", opening, closing, adds_bos=True, kind=None, **named),
        image_seq_length=4,
        chat_template=chat_template(opening, "<s>"),
    )


FAMILIES = [Family("gemma3", "Gemma3", _settings(), _processor, also=("main",))]
