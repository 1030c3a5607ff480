"""Shrinks a default config by the names of its keys."""

import functools
import importlib
import inspect
import re
from typing import Any

from vlfix._lab.families.parts import RELEASE
from vlfix._lab.shrinking.hints import Hints

Settings = dict[str, Any]
WIDTH, VOCABULARY = 64, 448
PAD, BOS, EOS = 256, 257, 258  # lower ids are bytes, and higher ones markers
# The first pattern that matches a key gives its value.
_SIZES = {
    r"(.*_)?head_dim": 32,
    r"num_key_value_heads|.*kv_heads|n_group|topk_group|n_shared_experts|moe_num_shared_experts": 1,
    r"(.*_)?heads|num_experts_per_tok|moe_k|top_k_experts|hc_count|hc_mult": 2,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|pos_emb_(height|width)": 4,
    r"resampler_depth|num_global_layers|first_k_dense_replace|encoder_layers|conf_num_hidden_layers": 1,
    r".*(hidden|intermediate)_size.*|.*embed_dim|d_model|.*ffn_dim": WIDTH,
    r"(projection|output|output_proj|projector_.*put)_dims?": WIDTH,
    r".*rank|resampler_n_latents": 8,
    r"sliding_window": 24,
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_position_embeddings|num_patches": 16,
    r"pad_token_id": PAD,
    r"bos_token_id": BOS,
    r"eos_token_id": EOS,
    r".*(dropout|drop_path|jitter).*|num_nextn_predict_layers|num_kv_shared_layers": 0,
}
# What a real processor's output must agree with.
_OF_THE_INPUTS = re.compile(
    r".*(vocab|_token_|image_size|patch|pooling|_latents|codebook|num_embeddings|num_position_embeddings|downsample_rat).*"
)
_LAYER_PICKS = ("deepstack_visual_indexes", "fullatt_block_indexes", "intermediate_layers_indices")


def setting(settings: Settings, *keys: str) -> Any:
    """Returns the first of these keys that the config or its vision part sets."""
    values = (part.get(key) for key in keys for part in (settings.get("vision_config") or {}, settings))
    value = next(filter(None, values), None)
    return value[0] if isinstance(value, list | tuple) else value


def tile_side(settings: Settings) -> int:
    return 4 * int(setting(settings, "patch_size") or 16)


def _with_few_layers(settings: Settings) -> Settings:
    """Returns the settings that keep one layer of each kind, and at least two."""
    if not (depth := next((key for key in ("num_hidden_layers", "depth") if settings.get(key)), None)):
        return {}
    count = settings[depth]
    lists = [key for key, value in settings.items() if isinstance(value, list | tuple) and len(value) == count]
    kinds = [tuple(str(settings[key][layer]) for key in lists if key.endswith("types")) for layer in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:3]
    kept = kept if len(kept) > 1 else [0, min(1, count - 1)]
    picked = {key: [settings[key][layer] for layer in kept] for key in lists}
    return {key: [0, 1] if value == kept else value for key, value in picked.items()} | {depth: len(kept)}


def _small_value(key: str, value: object) -> object:
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
    if key in _LAYER_PICKS:
        return [0]
    if size is None or isinstance(value, bool | str | dict) or not (value or (value == 0 and "token" in key)):
        return value
    if isinstance(value, list | tuple) and "token" not in key:
        return [size] * len(value)
    return float(size) if isinstance(value, float) else size


def _rotary(settings: Settings, is_m_rope: bool) -> Settings:
    key = "rope_parameters" if RELEASE >= (5,) else "rope_scaling"
    rope = settings.get(key) or ({} if RELEASE >= (5,) else {"rope_type": "default"})
    if not (is_m_rope and rope):
        return {key: rope} if RELEASE < (5,) and "cross_attention_layers" in settings else {}
    pairs = int(16 * (rope.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1))
    rope = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    base = {"rope_theta": 100.0}  # so that every section turns within a short prompt
    return {key: rope | base} if RELEASE >= (5,) else {key: rope} | base


def _shrunk(settings: Settings, is_m_rope: bool) -> Settings:
    small = {
        key: _shrunk(value, is_m_rope) if isinstance(value, dict) and "model_type" in value else value
        for key, value in settings.items()
        if key != "per_layer_config"
    }
    small = {key: _small_value(key, value) for key, value in (small | _with_few_layers(small)).items()}
    if "num_key_value_heads" in small and settings["num_key_value_heads"] == settings.get("num_attention_heads"):
        small["num_key_value_heads"] = 2
    if small.get("qk_rope_head_dim"):
        small.pop("qk_head_dim", None)
    if small.get("image_size") and small.get("patch_size"):
        side = tile_side({"patch_size": small["patch_size"]})
        small["image_size"] = side if isinstance(small["image_size"], int) else [side, side]
    return small | (_rotary(small, is_m_rope) if {"vocab_size", "num_key_value_heads"} <= small.keys() else {})


def with_the_inputs_of(real: Settings, small: Settings) -> Settings:
    """Returns the small settings, with the real vocabulary and the real geometry of images."""
    merged = dict(small)
    for key in small.keys() & real.keys():
        if isinstance(small[key], dict) and isinstance(real[key], dict) and key.endswith("config"):
            merged[key] = with_the_inputs_of(real[key], small[key])
        elif _OF_THE_INPUTS.fullmatch(key) or key in (
            "image_grid_pinpoints",
            "image_seq_length",
            "mm_tokens_per_image",
        ):
            merged[key] = real[key]
    return merged


def small_settings(default: Any, cls: type, hints: Hints) -> Settings:
    modules = {cls.__module__, type(default.get_text_config()).__module__.replace("configuration_", "modeling_")}
    is_m_rope = any("mrope_section" in inspect.getsource(importlib.import_module(name)) for name in modules)
    settings = _shrunk(default.to_dict(), is_m_rope)
    if settings.get("image_grid_pinpoints"):
        side = tile_side(settings)
        settings["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]
    tokens = 4 if setting(settings, "downsample_ratio", "mm_tokens_per_image") else 16
    settings |= {key: tokens for key in ("image_seq_length", "mm_tokens_per_image") if key in settings}
    for path, value in hints.config.items():
        *parents, key = re.sub(r"^(text|vision)\.", r"\1_config.", path).split(".")
        functools.reduce(dict.__getitem__, parents, settings)[key] = value
    return {key: value for key, value in settings.items() if key not in ("model_type", "transformers_version")}
