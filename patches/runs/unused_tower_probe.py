"""The probe of unused-tower."""

import functools
from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.models import backward, build, logits
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.samples import samples


def _error_of_a_rank(family: str, rank: int) -> float:
    """Takes two passes, and measures the second against the mean of both ranks' rows alone."""
    model, rows = build(family), samples(family, [5], [7])
    right = torch.stack([backward(model, logits(model, row.inputs)) for row in rows]).mean(0)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    found = [backward(model, wrapped(**rows[rank].inputs, use_cache=False).logits) for _ in range(2)]
    return relative_gap(found[1], right)


def _text_alone(family: str) -> float:
    return float(max(on_two_ranks(functools.partial(_error_of_a_rank, family), patience=5)))


def cases() -> Iterator[Case]:
    yield case(_text_alone, "qwen2_5_vl")
