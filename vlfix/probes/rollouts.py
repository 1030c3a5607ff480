"""Probes of `generate()`."""

import functools
from collections.abc import Iterator

import torch

from ._case import Case, Tensor, case, gap
from ._families import M_ROPE, MAIN, TILED, present
from ._models import build, enable_checkpointing, logits, rollout
from ._outside import FAMILY as OUTSIDE
from ._ranks import on_two_ranks
from ._samples import padded, sample, two_prompts


def _checkpointed(family: str) -> float:
    model, batch = build(family), padded(two_prompts(family))
    right = rollout(model, batch)[1]
    enable_checkpointing(model)
    return gap(rollout(model, batch)[1], right)


def under_checkpointing() -> Iterator[Case]:
    for family in [*present(*MAIN), OUTSIDE]:
        yield case(_checkpointed, family)


def _stop_early_on_rank_0(family: str, use_cache: bool, rank: int) -> float:
    model, batch = build(family), padded(two_prompts(family))
    right = rollout(model, batch, 2 + 3 * rank, use_cache=use_cache)[1]
    return gap(rollout(model, batch, 2 + 3 * rank, use_cache=use_cache, synced_gpus=True)[1], right)


def _uneven(family: str, cache: str) -> float:
    build(family)  # imports the model once, before the ranks fork
    return float(max(on_two_ranks(functools.partial(_stop_early_on_rank_0, family, cache == "cached"))))


def on_uneven_ranks() -> Iterator[Case]:
    for family in present("qwen2_vl", "idefics3", "mllama"):
        yield case(_uneven, family, "uncached")
        yield case(_uneven, family, "cached")


def _cached(family: str) -> float:
    """A padded rollout against a plain forward over each finished sample alone."""
    prompts = two_prompts(family)
    model = build(family).eval()
    tokens, found = rollout(model, padded(prompts))
    right: list[Tensor] = []
    for prompt, row in zip(prompts, tokens.tolist(), strict=True):
        prompt.say(*row)
        known = {"position_ids": prompt.positions} if family in M_ROPE else {}
        right.append(logits(model, prompt.inputs | known)[0, -len(row) - 1 : -1])
    return gap(found, torch.stack(right))


def _uncached(family: str) -> float:
    """Against the cached rollout of an unpadded prompt, which needs no decode positions and no padding mask."""
    model, batch = build(family).eval(), two_prompts(family)[0].inputs
    return gap(rollout(model, batch, use_cache=False)[1], rollout(model, batch)[1])


def decode_positions() -> Iterator[Case]:
    for family in present("qwen2_vl", "qwen3_vl", "glm4v", "qwen3_5"):
        yield case(_cached, family)


def _text_only(family: str) -> float:
    model, batch = build(family), sample(family, [7]).inputs
    embeddings = model.get_input_embeddings()(batch["input_ids"].to(model.device))
    return gap(logits(model, batch), logits(model, batch, input_ids=None, inputs_embeds=embeddings))


def without_image_tokens() -> Iterator[Case]:
    yield case(_text_only, "llava")
    for family in present("llava", "idefics3", "smolvlm", "mllama"):
        yield case(_cached, family)


def sliding_cache() -> Iterator[Case]:
    for family in present("gemma3"):
        yield case(_cached, family)


def without_a_cache() -> Iterator[Case]:
    for family in present("qwen2_vl", "qwen3_vl", "llava", "mllama", *TILED):
        yield case(_uncached, family)
