"""Puts PrefixGrouper into a trainer's scoring passes, for Qwen2.5-VL with sdpa. It has no trainer of its own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vlfix._lab.steps.recorded import run_around


def _attend(sdpa: Any, module: Any, *inputs: Any, grouper: Any = None, **options: Any) -> Any:
    if grouper is None:
        return sdpa(module, *inputs, **options)

    def causally(queries: Any, keys: Any, values: Any, is_real: Any) -> Any:
        sizes = queries.shape[2], keys.shape[2]
        mask = is_real.new_ones(sizes).tril(sizes[1] - sizes[0]) & is_real[:, None, None]
        return sdpa(module, queries, keys, values, mask, **options)[0]

    return grouper.forward(causally, *inputs[:3]), None


def _decode(scoring: dict[str, Any], stock: Any, **inputs: Any) -> Any:
    from prefix_grouper import PrefixGrouper

    if "edge" not in scoring:
        return stock(**inputs)
    edge, is_real, groups = scoring["edge"], scoring["attention_mask"].bool(), dict[str, list[int]]()
    for row, prompt in enumerate(scoring["input_ids"][:, :edge].tolist()):
        groups.setdefault(str(prompt), []).append(row)
    firsts, rows = [group[0] for group in groups.values()], [row for group in groups.values() for row in group]
    masks = is_real[firsts, :edge], is_real[rows, edge:]
    grouper = PrefixGrouper.from_ungrouped_masks(*masks, list(map(len, groups.values())), is_real.device)

    def grouped(values: Any) -> Any:
        return grouper.concat_input(values[firsts, :edge], masks[0], values[rows, edge:], masks[1])

    states, positions = inputs["inputs_embeds"], inputs["position_ids"].permute(1, 2, 0)
    inputs |= {"inputs_embeds": grouped(states), "position_ids": grouped(positions).permute(2, 0, 1)}
    output = stock(**inputs | {"attention_mask": {"full_attention": None}, "grouper": grouper})
    scored = grouper.split_output(output.last_hidden_state, include_prefix_last=1)[2]
    output.last_hidden_state = torch.zeros_like(states)
    output.last_hidden_state[rows, edge - 1 : edge - 1 + scored.shape[1]] = scored
    return output


@contextlib.contextmanager
def prefix_grouper(trainer: Any) -> Iterator[None]:
    scoring: dict[str, Any] = {}

    def score(stock: Any, model: Any, ids: Any, mask: Any, kept: int, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.dict(scoring, edge=ids.shape[1] - kept):
            return stock(model, ids, mask, kept, *args, **kwargs)

    def note_the_rows(_: object, __: object, inputs: dict[str, Any]) -> None:
        scoring.update({name: inputs[name] for name in ("input_ids", "attention_mask") if "edge" in scoring})

    run_around(trainer, "_get_per_token_logps_and_entropies", score)
    for model in filter(None, (trainer.model, trainer.ref_model)):
        backbone = next(part for part in model.modules() if "language_model" in part._modules)
        backbone.register_forward_pre_hook(note_the_rows, with_kwargs=True)
        run_around(backbone.language_model, "forward", functools.partial(_decode, scoring))
    ALL_ATTENTION_FUNCTIONS["sdpa"] = functools.partial(_attend, ALL_ATTENTION_FUNCTIONS["sdpa"])
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
