"""The probe of packed-samples."""

import importlib.util
from collections.abc import Iterator, Sequence

import torch

from vlfix._lab.case import Batch, Case, Unavailable, case, gap, refusal, relative_gap
from vlfix._lab.families import present
from vlfix._lab.models import Hardware, backward, build, logits
from vlfix._lab.samples import ImageGrid, LaidOutSample, packed, samples
from vlfix._seams.upstream import Module, Tensor


def alone(model: Module, rows: Sequence[LaidOutSample]) -> Tensor:
    return torch.cat([logits(model, row.inputs, position_ids=row.positions) for row in rows], 1)


def pack_error(model: Module, rows: Sequence[LaidOutSample], pack: Batch) -> float:
    """Returns the larger of the error in logits and the relative error in gradients."""
    right, found = alone(model, rows), logits(model, pack)
    return max(gap(found, right), relative_gap(backward(model, found), backward(model, right)))


def _rows(family: str) -> list[LaidOutSample]:
    return samples(family, [2, ImageGrid(2, 3), 3], [5], [ImageGrid(3, 1), 2])


def _pack(family: str, attention: str, position_rows: int) -> float:
    rows = _rows(family)
    return pack_error(build(family, attention), rows, packed(rows, position_rows))


def _one_sample(family: str) -> float:
    rows = _rows(family)[:1]
    return pack_error(build(family), rows, packed(rows))


def _linear_attention(family: str) -> float:
    return refusal(lambda: logits(build(family), packed(_rows(family))), "linear attention")


def _flash(family: str) -> float:
    if Hardware.device != "cuda" or not importlib.util.find_spec("flash_attn"):
        raise Unavailable("needs flash-attn and a GPU")
    model, rows = build(family, "flash_attention_2").bfloat16(), _rows(family)
    return relative_gap(logits(model, packed(rows)).float(), alone(model, rows).float())


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"):
        yield case(_pack, family, "sdpa", 3)
        yield case(_pack, family, "eager", 4)
        yield case(_one_sample, family)
    yield case(_pack, "qwen2_vl", "sdpa", 1)
    yield case(_flash, "qwen2_vl", tolerance=0.05)
    for family in present("qwen3_5"):
        yield case(_linear_attention, family)
