"""A model that lives outside transformers and, like DeTikZify, merges its image whenever its cache looks empty."""

from typing import Any

import torch
import transformers
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from vlfix._lab.families.parts import EOS, IMAGE, PAD, RELEASE, TILE, VOCABULARY, WIDTH
from vlfix._seams.upstream import Tensor

FAMILY = "outside"
_CACHE = "cache" if hasattr(CausalLMOutputWithPast(), "cache") else "past_key_values"


class SketchConfig(PretrainedConfig):
    model_type = "vlfix-sketch"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.pad_token_id, self.eos_token_id, self.image_token_id = PAD, EOS, IMAGE
        self.vocab_size, self.hidden_size, self.num_hidden_layers, self.use_cache = VOCABULARY, WIDTH, 1, True


class SketchModel(PreTrainedModel, GenerationMixin):
    config_class = SketchConfig
    supports_gradient_checkpointing = True
    _supports_cache_class = True

    def __init__(self, config: SketchConfig) -> None:
        super().__init__(config)
        self.gradient_checkpointing = False
        self.image_token_id = config.image_token_id
        self.embed_tokens = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.vision_model = torch.nn.Conv2d(3, WIDTH, TILE // 2, stride=TILE // 2)
        self.attention = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.lm_head = torch.nn.Linear(WIDTH, VOCABULARY)
        if RELEASE >= (5,):
            self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.embed_tokens

    def inputs_merger(self, input_ids: Tensor, inputs_embeds: Tensor, image_hidden_states: Tensor) -> Tensor:
        merged = inputs_embeds.clone()
        merged[input_ids == self.image_token_id] = image_hidden_states.reshape(-1, merged.shape[-1])
        return merged

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        **options: object,
    ) -> dict[str, object]:
        cache = options.get(_CACHE)
        if cache is None and options.get("use_cache"):  # 5.0's generate() leaves this to the model
            cache = transformers.DynamicCache()
        is_first = cache is None or input_ids.shape[1] == vars(cache).setdefault("prompt_length", input_ids.shape[1])
        inputs = {"attention_mask": attention_mask, "pixel_values": pixel_values, "use_cache": options.get("use_cache")}
        return {"input_ids": input_ids if is_first else input_ids[:, -1:], _CACHE: cache, **inputs}

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, pixel_values: Tensor, use_cache: bool = False, **options: Any
    ) -> Any:
        given = options.get(_CACHE)
        cache = given if use_cache and not (self.gradient_checkpointing and self.training) else None
        hidden = self.embed_tokens(input_ids)
        if cache is None or cache.get_seq_length() == 0:
            hidden = self.inputs_merger(input_ids, hidden, self.vision_model(pixel_values).flatten(2).mT)
        query, key, value = self.attention(hidden)[:, None].chunk(3, -1)
        if cache is not None:
            key, value = cache.update(key, value, 0)
        order = torch.arange(key.shape[2], device=key.device)
        asking = order[-query.shape[2] :, None]
        visible = (order <= asking) & attention_mask[:, None, None].bool() | (order == asking)
        hidden = hidden + torch.nn.functional.scaled_dot_product_attention(query, key, value, visible)[:, 0]
        return CausalLMOutputWithPast(logits=self.lm_head(hidden), **{_CACHE: given})
