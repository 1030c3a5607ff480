"""Distances from an independent reference that several probes measure."""

import inspect

import torch

from vlfix._lab.case import Batch, gap
from vlfix._lab.families import M_ROPE
from vlfix._lab.models import build, logits, placed, rollout
from vlfix._lab.samples import Layout, padded, samples, two_prompts
from vlfix._seams.upstream import Module, Tensor


def rope_index_of(model: Module, batch: Batch) -> Tensor:
    function = (model if hasattr(model, "get_rope_index") else model.model).get_rope_index
    names = inspect.signature(function).parameters
    return function(**placed({name: value for name, value in batch.items() if name in names}, model))[0]


def index_error(family: str, *layouts: Layout) -> float:
    """Measures `get_rope_index` on a padded batch, against positions worked out token by token."""
    rows = samples(family, *layouts)
    found = rope_index_of(build(family), padded(rows))
    return max(gap(found[:, index, -len(row.ids) :], row.positions[:, 0]) for index, row in enumerate(rows))


def cached_rollout_error(family: str) -> float:
    """Measures a padded rollout against a plain forward over each finished sample alone."""
    prompts = two_prompts(family)
    model = build(family).eval()
    tokens, found = rollout(model, padded(prompts))
    right: list[Tensor] = []
    for prompt, row in zip(prompts, tokens.tolist(), strict=True):
        prompt.say(*row)
        known = {"position_ids": prompt.positions} if family in M_ROPE else {}
        right.append(logits(model, prompt.inputs | known)[0, -len(row) - 1 : -1])
    return gap(found, torch.stack(right))
