"""Mllama."""

from vlfix._lab.families.parts import IMAGE, Family, text_settings, tower_settings


def _settings() -> dict[str, object]:
    text = text_settings(num_hidden_layers=3, cross_attention_layers=[1], rope_scaling={"rope_type": "default"})
    tiles = {"max_num_tiles": 2, "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]}
    tower = tower_settings(
        attention_heads=2, num_global_layers=1, intermediate_layers_indices=[0], vision_output_dim=48
    )
    del tower["num_attention_heads"]
    return {"text_config": text, "vision_config": tower | tiles, "image_token_index": IMAGE}


FAMILIES = [Family("mllama", "Mllama", _settings(), also=("main",))]
