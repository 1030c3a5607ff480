"""The probe of model-loss."""

from collections.abc import Iterator

import torch
import transformers

from vlfix._lab import families
from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import BOS, PAD, TILE, VOCABULARY, text_settings, tower_settings
from vlfix._lab.models import build, noise, randomise_weights
from vlfix._seams.upstream import Tensor

_LABELS = torch.tensor([[20, 21, 22, 23], [30, 31, 32, 33]])
_PIXELS = noise(2, 3, TILE, TILE, seed="pixels")


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(2, labels[..., None]).mean()


def _after_adding_tokens(family: str) -> float:
    model = build(family).cpu()
    model.config.vocab_size = VOCABULARY  # a checkpoint that was saved before 4.52 has it here too
    model.resize_token_embeddings(model.get_input_embeddings().num_embeddings + 5)
    output = model(input_ids=_LABELS, labels=_LABELS, use_cache=False)
    return gap(output.loss, _cross_entropy(output.logits[:, :-1], _LABELS[:, 1:]))


def encoder_decoder() -> transformers.PreTrainedModel:
    decoder = transformers.TrOCRConfig(
        vocab_size=VOCABULARY, d_model=24, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=20
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**tower_settings()), decoder
    )
    config.pad_token_id, config.decoder_start_token_id = PAD, BOS
    return randomise_weights(transformers.VisionEncoderDecoderModel(config)).eval()


def _with_an_encoder(_: str) -> float:
    output = encoder_decoder()(pixel_values=_PIXELS, labels=_LABELS)
    return gap(output.loss, _cross_entropy(output.logits, _LABELS))


def _with_the_image_before_the_ids(_: str) -> float:
    config = transformers.GitConfig(vision_config=tower_settings(), **text_settings())
    model = randomise_weights(transformers.GitForCausalLM(config)).eval()
    output = model(input_ids=_LABELS, attention_mask=_LABELS * 0 + 1, pixel_values=_PIXELS, labels=_LABELS)
    return gap(output.loss, _cross_entropy(output.logits[:, -_LABELS.shape[1] : -1], _LABELS[:, 1:]))


def cases() -> Iterator[Case]:
    yield case(_with_an_encoder, "vision_encoder_decoder")
    yield case(_with_the_image_before_the_ids, "git")
    for family in families.present("qwen2_5_vl", "llava", "mllama"):
        yield case(_after_adding_tokens, family)
