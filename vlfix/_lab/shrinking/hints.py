"""What shrinking by name cannot guess about an architecture."""

from dataclasses import dataclass, field, replace
from typing import Any

from tokenizers import AddedToken


@dataclass(frozen=True)
class Hints:
    like: str | None = None
    """The family whose processor classes it borrows."""
    image: str = ""
    """What the chat template writes for an image."""
    video: str = ""
    adds_bos: bool = False
    """Both the template and the tokenizer write one."""
    audio: str = "WhisperFeatureExtractor"
    parts: dict[str, Any] = field(default_factory=dict)
    """Arguments of the default config."""
    config: dict[str, Any] = field(default_factory=dict)
    """Values in the small config, by dotted path."""
    images: dict[str, Any] = field(default_factory=dict)
    """Arguments of the image processor."""
    videos: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    """What a checkpoint's own files would set on the processor."""
    tokens: tuple[str, ...] = ()
    """More markers."""
    named: dict[str, str] = field(default_factory=dict)
    """Markers that are attributes of the tokenizer."""
    ids: dict[str, Any] = field(default_factory=dict)
    """Config keys that hold a marker's id."""


_GRID = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
_OVIS = ("<IMG_ATOM>", "<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>")
_OMNI = Hints(
    image="<vision_bos_token><image_token><vision_eos_token>", ids={"vision_start_token_id": "<vision_bos_token>"}
)
_GEMMA_4 = Hints(
    audio="Gemma4AudioFeatureExtractor",
    images={"max_soft_tokens": 70, "pooling_kernel_size": 2},
    videos={"max_soft_tokens": 70, "pooling_kernel_size": 2},
    parts={"vision_config": {}},
    config={"text.global_head_dim": 32, "text.sliding_window": 80, "vision.pooling_kernel_size": 2},
)
_SHARED_KV = {
    "text.num_hidden_layers": 4,
    "text.num_kv_shared_layers": 2,
    "text.layer_types": ["sliding_attention", "full_attention"] * 2,
}
# 4.x leaves these ids to a checkpoint's config.
_QWEN = Hints(
    config={"vision_start_token_id": 0, "vision_end_token_id": 0},
    named={"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
)
_MINICPM = Hints(images={"scale_resolution": 64}, config={"insert_layer_id": 0})
_INKLING = Hints(
    config={"vision.posemb_grid_size": 4, "vision.projection_hidden_dim": 64},
    images={"size": {"height": 40, "width": 40}},
)
_MOLMO = Hints(
    images={"overlap_margins": [1, 1], "max_crops": 2},
    config={"adapter_config.vision_feature_layer": [1, 0]},
    ids={"image_patch_id": "<im_patch>", "image_start_token_id": "<im_start>", "image_end_token_id": "<im_end>"},
)
_QUANTISER = {"base_channels": 32, "latent_channels": 32, "channel_multiplier": [1, 1, 1, 1, 1], "num_res_blocks": 1}
_CODES = tuple(f"IMGIMG{letter}Z" for letter in "ABCDEFGH")


def _under(prefix: str, **values: object) -> dict[str, object]:
    return {f"{prefix}.{key}": value for key, value in values.items()}


def _sam(prefix: str, **changes: object) -> dict[str, object]:
    return _under(prefix, global_attn_indexes=[1], mlp_dim=64, window_size=2, **changes)


def _deepseek_ocr(encoder: dict[str, object]) -> Hints:
    tower = _sam("vision.sam_config", output_channels=32, downsample_channels=[32, 64], image_size=128)
    text = _under("text", mlp_layer_types=["dense", "sparse"], num_experts_per_tok=2)
    images = {"size": {"height": 128, "width": 128}, "tile_size": 64}
    return Hints(config=tower | text | _under("vision.encoder_config", **encoder), images=images)


HINTS = {
    "apertus1p5": Hints(
        audio="WavTokenizerFeatureExtractor",
        config=_under("vision", codebook_size=8, **_QUANTISER)
        | _under("audio_config", codebook_dim=64, codebook_size=8, num_filters=4, decoder_num_layers=1)
        | {"image_token_offset": 416, "audio_token_offset": 424},
        images={"size": {"min_pixels": 1024, "max_pixels": 8192}},
    ),
    "aria": Hints(
        config={"vision.image_size": 980, "vision.patch_size": 196, "projector_patch_to_query_dict": {25: 4}},
        images={"max_image_size": 980},
        processor={"size_conversion": {980: 4}},
    ),
    "blip-2": Hints(
        image=":",  # its processor writes the markers itself
        config={"text.word_embed_proj_dim": 64},
        processor={"num_query_tokens": 32},
        attributes={"image_token": AddedToken("<image_token>", normalized=False, special=True)},
    ),
    "chameleon": Hints(
        config=_under("vq_config", num_embeddings=8, resolution=64, **_QUANTISER)
        | {"vocabulary_map": {"<image>": 262} | {code: 416 + index for index, code in enumerate(_CODES)}},
    ),
    "cohere_compass": Hints(
        named={
            f"{kind.lower().removesuffix('_pad')}_token": f"<|{kind}|>"
            for kind in ("IMAGE_PAD", "VIDEO_PAD", "VISION_START", "VISION_END")
        },
        config={
            "text.rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 6, 4]}
            }
        },
    ),
    "cosmos3_edge": Hints(attributes={"return_mm_token_type_ids": True}),
    # Its queries fit these sizes alone, at which global attention takes minutes.
    "deepseek_ocr2": Hints(
        config=_deepseek_ocr({}).config | {"vision.sam_config.global_attn_indexes": []},
        images={"size": {"height": 1024, "width": 1024}, "tile_size": 768},
    ),
    "deepseek_vl_hybrid": Hints(
        config=_sam("high_res_vision_config", image_size=256, output_channels=16),
        images={"high_res_size": {"height": 256, "width": 256}},
    ),
    "dots3_note": Hints(
        config=_under("vision", adapter_in_dim=64, adapter_out_dim=64)
        | _under("audio_config", adapter_input_size=64, adapter_out_dim=64, feature_size=8, conv_output_size=64)
    ),
    "fast_vlm": Hints(
        like="llava",
        config={"vision.architecture": "fastvit_t8", "vision.hidden_size": 768},
        processor={"patch_size": 32},
    ),
    "glmga": Hints(like="glm46v"),
    "granite4_vision": Hints(
        config={"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]},
        processor={"downsample_rate": "1/2"},
    ),
    "granite_docling": Hints(
        tokens=_GRID,
        processor={"image_seq_len": 1},
        named={"image_token": "<image>"},
        images={"crop_to_patches": False},
    ),
    "idefics": Hints(image="<fake_token_around_image><image><fake_token_around_image>"),
    "inkling2": _INKLING,
    "inkling2_loop": replace(
        _INKLING,
        config=_INKLING.config
        | _under(
            "text",
            n_layers_per_attn_res_block=1,
            loop_layer_index_start=1,
            loop_layer_index_end=2,
            num_hidden_layers=4,
            layer_types=["hybrid_sliding", "hybrid"] * 2,
        ),
    ),
    "inkling_mm_model": Hints(
        audio="InklingFeatureExtractor",
        config=_under("vision", n_layers=2, patch_size=4),
        images={"size": {"height": 4, "width": 4}},
    ),
    "janus": Hints(config=_under("vq_config", num_embeddings=8, **_QUANTISER) | {"vision.num_image_tokens": 16}),
    "minimax_m3_vl": Hints(
        tokens=tuple(f"]<]{name}[>[" for name in ("image", "video", "start of image", "end of image")),
        config={"text.rotary_dim": 16, "merged_hidden_size": 256},
    ),
    "molmo3": replace(
        _MOLMO,
        config=_MOLMO.config | {"point_subpatch_id": 400, "point_loc_id": 401, "seg_mask_id": 402},
        ids={
            "image_patch_id": "<image_patch_token>",
            "image_low_res_id": "<image_low_res_token>",
            "point_patch_id": "<point_patch_token>",
            "center_patch_id": "<center_patch_token>",
        },
    ),
    "nemotron_h_omni": Hints(
        config=_under("text", n_groups=1, ssm_state_size=8, chunk_size=16),
        images={"min_num_patches": 4, "max_num_patches": 32},
    ),
    "perception_lm": Hints(
        config=_under(
            "vision",
            architecture="vit_pe_core_large_patch14_336",
            model_args={
                "embed_dim": 64,
                "img_size": [56, 56],
                "depth": 2,
                "num_heads": 2,
                "global_pool": "",
                "use_post_transformer_norm": False,
                "ref_feat_shape": [4, 4],
            },
        ),
        images={"tile_size": 56, "max_num_tiles": 4},
        processor={"patch_size": 14, "pooling_ratio": 1},
    ),
    "qwen4_exp": Hints(
        config=_under(
            "text",
            indexer_n_heads=2,
            indexer_kv_heads=1,
            indexer_head_dim=32,
            indexer_budget=512,
            indexer_compress_ratio=4,
        )
    ),
    "step3p7": Hints(
        images={"patch_size": 56, "max_image_size": 224},
        config={"text.share_expert_dim": 64, "text.sliding_window": 24},
    ),
    "unlimited_ocr": _deepseek_ocr({"image_size": 28}),
    "aya_vision": Hints(like="got_ocr2", images={"crop_to_patches": True}, config={"alignment_intermediate_size": 128}),
    "cohere2_vision": Hints(images={"patch_size": 2}),
    "cosmos3_omni": Hints(like="qwen3_vl"),
    "ernie4_5_vl_moe": Hints(
        config={"text.rope_parameters.mrope_section": [6, 6, 4], "text.mlp_layer_types": ["sparse"] * 2}
    ),
    "gemma3": Hints(adds_bos=True, image="<boi_token>", config={"vision.vision_use_head": False}),
    "gemma3n": Hints(
        adds_bos=True,
        audio="Gemma3nAudioFeatureExtractor",
        processor={"image_seq_length": 4},
        config=_SHARED_KV
        | {"vision.architecture": "test_convnext", "vision_soft_tokens_per_image": 4}
        | {"vision.vocab_offset": 416, "vision.vocab_size": 16}
        | {"audio_config.vocab_offset": 432, "audio_config.vocab_size": 16}
        | {"text.intermediate_size": [64] * 4, "text.activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    ),
    "gemma4": replace(_GEMMA_4, config=_GEMMA_4.config | _SHARED_KV | {"vision.position_embedding_size": 64}),
    "gemma4_unified": _GEMMA_4,
    "glm4v_moe": Hints(like="glm4v"),
    "glm_ocr": Hints(like="glm46v"),
    "hunyuan_vl": Hints(
        image="<image_start_token><image_token><image_end_token>",
        ids={"im_start_id": "<image_start_token>", "im_end_id": "<image_end_token>"},
        config={"text.head_dim": 32, "text.rope_parameters.mrope_section": [4, 4, 4, 4]},
    ),
    "hy_v4_vl": Hints(image="(<|image_pad|>)", named={"image_token": "<|image_pad|>"}),
    "idefics2": Hints(processor={"image_seq_len": 8}),
    "idefics3": Hints(tokens=_GRID),
    "internvl": Hints(like="got_ocr2"),
    "lfm2_vl": Hints(
        images={"min_image_tokens": 2, "max_image_tokens": 4, "max_tiles": 4, "max_num_patches": 16},
        named={"image_thumbnail": "<|img_thumbnail|>"},
        config={"text.layer_types": ["conv", "full_attention"]},
        tokens=tuple(f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)),
    ),
    "llama4": Hints(config={"vision.intermediate_size": 256, "vision.vision_output_dim": 64}),
    "llava_onevision1_5": Hints(images={"temporal_patch_size": 1}),
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mistral3": Hints(config={"vision.image_size": 112}, images={"size": {"longest_edge": 112}}),
    "mllama": Hints(
        config={"text.num_hidden_layers": 3, "text.cross_attention_layers": [1], "vision.vision_output_dim": 128}
    ),
    "molmo2": _MOLMO,
    "muse_glimmer": Hints(config={"out_hidden_size": 256}),
    "muse_spark": Hints(config={"out_hidden_size": 256}),
    "ovis2": Hints(
        tokens=_OVIS,
        named={"image_token": "<image>"},
        ids={"visual_indicator_token_ids": list(_OVIS[1:])},
        images={"crop_to_patches": True},
    ),
    "paligemma": Hints(images={"image_seq_length": 16}),
    "qianfan_ocr": Hints(image="<image>"),
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen2_5_omni_thinker": replace(_OMNI, like="qwen2_5_omni"),
    "qwen3_omni_moe_thinker": replace(_OMNI, like="qwen3_omni_moe"),
    "qwen3_vl_moe": Hints(like="qwen3_vl"),
    "smolvlm": Hints(tokens=_GRID),
    "vipllava": Hints(
        config={"vision_feature_layers": [-2, -1]}, processor={"vision_feature_select_strategy": "default"}
    ),
}
