"""The family record, and the vocabulary and sizes that all tiny models share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import transformers

from vlfix._engine.releases import release_of

RELEASE = release_of(transformers.__version__)
PAD, BOS, EOS, IMAGE, VIDEO, OPEN, CLOSE, OPEN_VIDEO, CLOSE_VIDEO = range(9)
FIRST_WORD, VOCABULARY = 16, 112
WIDTH, PATCH, TILE = 48, 4, 16
TOKENS_PER_SECOND = 2

Trait = Literal[
    "m-rope",
    "tiled",
    "cross-attention",
    "token-types",
    "paced-video",
    "video-markers",
    "whole-clips",
    "trained",
    "main",
]
_TRAIT_OF_KEY: dict[str, Trait] = {
    "spatial_merge_size": "m-rope",
    "scale_factor": "tiled",
    "perceiver_config": "tiled",
    "cross_attention_layers": "cross-attention",
    "mm_tokens_per_image": "token-types",
    "tokens_per_second": "paced-video",
    "video_start_token_id": "video-markers",
}


@dataclass(frozen=True)
class Family:
    name: str
    """Its folder in `transformers.models`."""
    prefix: str
    """What its class names start with."""
    settings: Mapping[str, Any]
    """The arguments of a tiny config."""
    processor: "Callable[[Family], Any] | None" = None
    """Builds its real processor. A family that has one is trained in the probes."""
    also: tuple[Trait, ...] = ()
    """Traits that its config does not show."""

    @property
    def traits(self) -> set[Trait]:
        keys = {*self.settings, *self.settings.get("text_config", ()), *self.settings["vision_config"]}
        found = {trait for key, trait in _TRAIT_OF_KEY.items() if key in keys}.union(self.also)
        return found | {"trained"} if self.processor else found

    def part(self, suffix: str) -> Any:
        """Returns one of the family's classes, such as its `Processor`."""
        return getattr(transformers, self.prefix + suffix)


def text_settings(**changes: Any) -> dict[str, Any]:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    return {**sizes, **ids, "num_hidden_layers": 2, "max_position_embeddings": 2048, **changes}


def tower_settings(**changes: object) -> dict[str, object]:
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    return {**sizes, "image_size": TILE, "patch_size": PATCH, **changes}
