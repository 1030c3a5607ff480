"""Qwen-VL and GLM-4V."""

from typing import Any

import transformers

from vlfix._lab.families.parts import (
    CLOSE,
    CLOSE_VIDEO,
    IMAGE,
    OPEN,
    OPEN_VIDEO,
    PATCH,
    RELEASE,
    TILE,
    TOKENS_PER_SECOND,
    VIDEO,
    WIDTH,
    Family,
    text_settings,
)
from vlfix._lab.families.text import chat_template, spelling_tokenizer

_PLAIN_TOWER = {"hidden_size": 32, "intermediate_size": 20, "out_hidden_size": WIDTH}


def _m_rope(text: dict[str, Any], tower: dict[str, Any], nested: bool = True, **changes: Any) -> dict[str, Any]:
    tower = {"depth": 2, "num_heads": 2, "patch_size": PATCH, "spatial_merge_size": 2, "temporal_patch_size": 2} | tower
    markers = changes or {"vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
    rest = {"vision_config": tower, "image_token_id": IMAGE, "video_token_id": VIDEO, **markers}
    return {"text_config": text, **rest} if nested else text | rest


def _sections(*sizes: int, **changes: Any) -> dict[str, Any]:
    return {"rope_type": "default", "type": "default", "mrope_section": list(sizes), **changes}


def _qwen2_vl() -> dict[str, object]:
    tower = {"embed_dim": 32, "hidden_size": WIDTH, "mlp_ratio": 1}
    return _m_rope(text_settings(rope_scaling=_sections(4, 4, 4)), tower, nested=RELEASE >= (4, 57))


def _qwen2_5_vl() -> dict[str, object]:
    tower = {"window_size": 4 * PATCH, "fullatt_block_indexes": [1], "tokens_per_second": TOKENS_PER_SECOND}
    return _m_rope(text_settings(rope_scaling=_sections(4, 4, 4)), _PLAIN_TOWER | tower, nested=RELEASE >= (4, 57))


def _qwen3_vl() -> dict[str, object]:
    text = text_settings(head_dim=24, rope_scaling=_sections(4, 4, 4, mrope_interleaved=True))
    return _m_rope(text, _PLAIN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]})


def _qwen3_5() -> dict[str, object]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    text = text_settings(
        head_dim=24, rope_parameters=rope, layer_types=["linear_attention", "full_attention"], **linear
    )
    return _m_rope(text | {"linear_num_value_heads": 2}, _PLAIN_TOWER | {"num_position_embeddings": 25})


def _glm4v() -> dict[str, object]:
    text = text_settings(rope_scaling=_sections(2, 2, 2), partial_rotary_factor=0.5)
    images = {"image_start_token_id": OPEN, "image_end_token_id": CLOSE}
    videos = {"video_start_token_id": OPEN_VIDEO, "video_end_token_id": CLOSE_VIDEO}
    return _m_rope(text, _PLAIN_TOWER | {"image_size": TILE}, True, **images, **videos)


def _qwen_processor(family: Family) -> object:
    markers = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    bounds: dict[str, Any] = {"min_pixels": 4 * PATCH**2, "max_pixels": (6 * PATCH) ** 2}
    if RELEASE >= (5,):  # without a size, some releases write the bounds into the class's own
        bounds["size"] = {"shortest_edge": bounds["min_pixels"], "longest_edge": bounds["max_pixels"]}
    parts = {
        "image_processor": transformers.Qwen2VLImageProcessor(patch_size=PATCH, **bounds),
        "tokenizer": spelling_tokenizer(*markers, kind=transformers.Qwen2TokenizerFast if RELEASE < (5,) else None),
    }
    if RELEASE >= (4, 52):
        video = getattr(transformers, f"{family.prefix}VideoProcessor", None) or transformers.Qwen2VLVideoProcessor
        parts["video_processor"] = video()
    return family.part("Processor")(**parts, chat_template=chat_template(markers[2] + markers[0] + markers[3]))


FAMILIES = [
    Family("qwen2_vl", "Qwen2VL", _qwen2_vl(), also=("main", "whole-clips")),
    Family("qwen2_5_vl", "Qwen2_5_VL", _qwen2_5_vl(), _qwen_processor, also=("main", "whole-clips")),
    Family("qwen3_vl", "Qwen3VL", _qwen3_vl(), _qwen_processor, also=("main",)),
    Family("qwen3_5", "Qwen3_5", _qwen3_5()),
    Family("glm4v", "Glm4v", _glm4v()),
]
