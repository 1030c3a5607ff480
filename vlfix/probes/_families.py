"""The configuration of a tiny model of each family. They share one vocabulary."""

from collections.abc import Callable
from typing import Any

import transformers

from .._releases import release_of

RELEASE = release_of(transformers.__version__)
PAD, BOS, EOS, IMAGE, VIDEO, OPEN, CLOSE, OPEN_VIDEO, CLOSE_VIDEO = range(9)
FIRST_WORD, VOCABULARY = 16, 112
WIDTH, PATCH, TILE = 48, 4, 16
TOKENS_PER_SECOND = 2

M_ROPE = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "qwen3_5")
TILED = ("idefics2", "idefics3", "smolvlm")
MAIN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "mllama", "idefics3", "smolvlm", "llava", "gemma3")


def _text(**own: Any) -> dict[str, Any]:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    return {**sizes, **ids, "num_hidden_layers": 2, "max_position_embeddings": 2048, **own}


def _tower(**own: Any) -> dict[str, Any]:
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    return {**sizes, "image_size": TILE, "patch_size": PATCH, **own}


def _m_rope(text: dict[str, Any], tower: dict[str, Any], nested: bool = True, **own: Any) -> dict[str, Any]:
    tower = {"depth": 2, "num_heads": 2, "patch_size": PATCH, "spatial_merge_size": 2, "temporal_patch_size": 2} | tower
    markers = own or {"vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
    rest = {"vision_config": tower, "image_token_id": IMAGE, "video_token_id": VIDEO, **markers}
    return {"text_config": text, **rest} if nested else text | rest


def _sections(*sizes: int, **own: Any) -> dict[str, Any]:
    return {"rope_type": "default", "type": "default", "mrope_section": list(sizes), **own}


_PLAIN_TOWER = {"hidden_size": 32, "intermediate_size": 20, "out_hidden_size": WIDTH}


def _qwen2_vl() -> dict[str, Any]:
    tower = {"embed_dim": 32, "hidden_size": WIDTH, "mlp_ratio": 1}
    return _m_rope(_text(rope_scaling=_sections(4, 4, 4)), tower, nested=RELEASE >= (4, 57))


def _qwen2_5_vl() -> dict[str, Any]:
    tower = {"window_size": 4 * PATCH, "fullatt_block_indexes": [1], "tokens_per_second": TOKENS_PER_SECOND}
    return _m_rope(_text(rope_scaling=_sections(4, 4, 4)), _PLAIN_TOWER | tower, nested=RELEASE >= (4, 57))


def _qwen3_vl() -> dict[str, Any]:
    text = _text(head_dim=24, rope_scaling=_sections(4, 4, 4, mrope_interleaved=True))
    return _m_rope(text, _PLAIN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]})


def _qwen3_5() -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    text = _text(head_dim=24, rope_parameters=rope, layer_types=["linear_attention", "full_attention"], **linear)
    return _m_rope(text | {"linear_num_value_heads": 2}, _PLAIN_TOWER | {"num_position_embeddings": 25})


def _glm4v() -> dict[str, Any]:
    text = _text(rope_scaling=_sections(2, 2, 2), partial_rotary_factor=0.5)
    images = {"image_start_token_id": OPEN, "image_end_token_id": CLOSE}
    videos = {"video_start_token_id": OPEN_VIDEO, "video_end_token_id": CLOSE_VIDEO}
    return _m_rope(text, _PLAIN_TOWER | {"image_size": TILE}, True, **images, **videos)


def _idefics2() -> dict[str, Any]:
    heads = {"resampler_n_heads": 2, "resampler_head_dim": 8, "num_key_value_heads": 1}
    resampler = {"hidden_size": WIDTH, "resampler_n_latents": 4, "resampler_depth": 1, **heads}
    parts = {"text_config": _text(model_type="mistral"), "vision_config": _tower(), "perceiver_config": resampler}
    return parts | {"image_token_id": IMAGE}


def _idefics3() -> dict[str, Any]:
    parts = {"text_config": _text(model_type="llama"), "vision_config": _tower()}
    return parts | {"image_token_id": IMAGE, "pad_token_id": PAD, "scale_factor": 2}


def _llava() -> dict[str, Any]:
    tower = _tower(model_type="clip_vision_model", patch_size=2 * PATCH)
    parts = {"text_config": _text(model_type="llama"), "vision_config": tower}
    return parts | {"image_token_index": IMAGE, "image_seq_length": 4, "vision_feature_layer": -1, "pad_token_id": PAD}


def _gemma3() -> dict[str, Any]:
    text = _text(head_dim=24, query_pre_attn_scalar=24, sliding_window=256, sliding_window_pattern=2)
    markers = {"image_token_index": IMAGE, "boi_token_index": OPEN, "eoi_token_index": CLOSE}
    return {"text_config": text, "vision_config": _tower(vision_use_head=False), "mm_tokens_per_image": 4, **markers}


def _mllama() -> dict[str, Any]:
    text = _text(num_hidden_layers=3, cross_attention_layers=[1], rope_scaling={"rope_type": "default"})
    tiles = {"max_num_tiles": 2, "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]}
    tower = _tower(attention_heads=2, num_global_layers=1, intermediate_layers_indices=[0], vision_output_dim=48)
    del tower["num_attention_heads"]
    return {"text_config": text, "vision_config": tower | tiles, "image_token_index": IMAGE}


_FAMILIES: dict[str, tuple[str, Callable[[], dict[str, Any]]]] = {
    "qwen2_vl": ("Qwen2VL", _qwen2_vl),
    "qwen2_5_vl": ("Qwen2_5_VL", _qwen2_5_vl),
    "qwen3_vl": ("Qwen3VL", _qwen3_vl),
    "qwen3_5": ("Qwen3_5", _qwen3_5),
    "glm4v": ("Glm4v", _glm4v),
    "idefics2": ("Idefics2", _idefics2),
    "idefics3": ("Idefics3", _idefics3),
    "smolvlm": ("SmolVLM", _idefics3),
    "llava": ("Llava", _llava),
    "gemma3": ("Gemma3", _gemma3),
    "mllama": ("Mllama", _mllama),
}


def present(*families: str) -> list[str]:
    """Those of the families that this release has."""
    return [family for family in families if hasattr(transformers.models, family)]


def part(family: str, suffix: str) -> Any:
    """One of the family's classes, such as its `Processor`."""
    return getattr(transformers, _FAMILIES[family][0] + suffix)


def config(family: str) -> Any:
    return part(family, "Config")(**_FAMILIES[family][1]())
