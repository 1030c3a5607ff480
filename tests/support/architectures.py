"""A tiny model of any architecture in transformers' own mappings, shrunk by the names of its config's keys."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

_TASKS = ("CTC", "SPEECH_SEQ_2_SEQ", "IMAGE_CLASSIFICATION", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
_SIZES = {
    r"(.*_)?head_dim|d_kv|d_head|kv_channels": 16,
    r"(.*_)?heads?|n_head|num_experts_per_tok|moe_k|num_conv_pos_embedding_groups": 2,
    r"n_group|topk_group|n_shared_experts|first_k_dense_replace": 1,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|num_conv_pos_embeddings": 4,
    r"(.*_)?(hidden|intermediate|embedding)_(size|dim)|d_model|n_embd|dim|emb_dim|.*ffn_dim|d_ff|d_inner": 32,
    r".*lora_rank|word_embed_proj_dim": 32,
    r"rotary_dim|sliding_window": 8,
    r"(.*_)?vocab_size(_per_layer_input)?": 128,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
    r"max_source_positions": 20,
    r"image_size": 64,
}
_DEPTH = r"(num_)?(hidden_|encoder_|decoder_)?layers|n_layers?"
# Where the default config leaves out a part that is worth testing.
_OWN = {
    "t5": {"decoder_start_token_id": 0},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "mask_token_id": 4, "position_embedding_type": "rotary"},
    "wav2vec2-conformer": {"position_embeddings_type": "rotary", "vocab_size": 128},
    "wav2vec2-bert": {"position_embeddings_type": "rotary", "vocab_size": 128},
}


def class_names():
    """Model type to the class of its first task."""
    found = {}
    for task in _TASKS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(kind, name if isinstance(name, str) else name[0])
    return found


def _shrunk(settings):
    depths = {value for key, value in settings.items() if re.fullmatch(_DEPTH, key) and type(value) is int}
    small = {}
    for key, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("_config"):
            value = _shrunk(value)
        elif type(value) is int and re.fullmatch(_DEPTH, key):
            value = 2
        elif type(value) is int and key.endswith("_token_id"):
            value = value if value < 128 else 3
        elif type(value) is int and value > 0 and size:
            value = size
        elif key in ("conv_dim", "tdnn_dim"):
            value = [8] * len(value)
        elif key == "depths":
            value = [1] * len(value)
        elif isinstance(value, list | tuple) and len(value) in depths:
            value = [value[0], value[-1]]
        small[key] = value
    return small


def tiny(kind):
    default = transformers.AutoConfig.for_model(kind, **_OWN.get(kind, {}))
    settings = {key: value for key, value in _shrunk(default.to_dict()).items() if key != "model_type"}
    config, cls = type(default)(**settings), getattr(transformers, class_names()[kind])
    with torch.device("meta"):
        if sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters()) > 8e6:
            raise ValueError("it cannot be shrunk by the names of its keys")
    return cls(config)


def inputs_for(model):
    config, names = model.config, inspect.signature(model.forward).parameters
    ids = torch.arange(10, 34).view(2, 12)
    noise = lambda *shape: torch.randn(shape, generator=torch.Generator().manual_seed(1))  # noqa: E731
    if "input_values" in names:
        batch = {"input_values": noise(2, 4000)}
    elif model.main_input_name == "input_features":
        bins = getattr(config, "num_mel_bins", None)
        width = getattr(config, "feature_projection_input_dim", 80)
        batch = {"input_features": noise(2, bins, 40) if bins else noise(2, 40, width)}
    elif "input_ids" in names:
        batch = {"input_ids": ids, "attention_mask": (ids != 22).long()}
    else:
        batch = {"pixel_values": noise(2, 3, 64, 64)}
    return batch | ({"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in names else {})


def llama(cls=transformers.LlamaForCausalLM):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": 112, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return cls(transformers.LlamaConfig(**sizes, **ids, initializer_range=0.2))
