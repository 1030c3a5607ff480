"""Probes of what the loss sees, against a fresh model that is given each sample alone."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from .._fault import matches
from .._stack import detect
from ._case import Case, Tensor, case, gap, relative_gap
from ._families import present
from ._ranks import on_two_ranks
from ._samples import takes_kinds
from ._training import Watched, dataset

_TAKES_LISTS = matches({"trl": ">=0.24"}, detect())


def _padded_right(family: str) -> float:
    """Against the same run padded on the left, so that a second BOS shifts both alike."""
    right, trainer = Watched(family).run(), Watched(family)
    trainer.processing_class.tokenizer.padding_side = "right"
    found = trainer.run().loss_logps
    return max(gap(found[tokens], logps) for tokens, logps in right.loss_logps.items())


def right_padding() -> Iterator[Case]:
    for family in [*filter(takes_kinds, present("qwen3_vl")), "gemma3"]:
        yield case(_padded_right, family)


def _loss(family: str, counts: tuple[int | None, ...] = (1, 1, 1, 1), micro_batch: int = 8) -> float:
    sizes: dict[str, Any] = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": 8 // micro_batch,
    }
    return Watched(family, dataset(counts), **sizes).run().loss_error()


def second_bos() -> Iterator[Case]:
    if _TAKES_LISTS:  # earlier releases pass no token types at all, which is missing-token-types
        yield case(_loss, "gemma3")


def text_only_rows() -> Iterator[Case]:
    if _TAKES_LISTS:
        yield case(_loss, "qwen2_5_vl", (1, None, 1, 1))
        yield case(_loss, "qwen2_5_vl", (1, 0, 1, 1), 1)
        yield case(_loss, "idefics3", (0, 0, 0, 0))
        yield case(_loss, "idefics3", (0, 1, 2, 0))


def several_images() -> Iterator[Case]:
    if _TAKES_LISTS:
        yield case(_loss, "llava", (2, 1, 3, 1), 4)
        yield case(_loss, "idefics3", (2, 0, 2, 0))


def _accumulated(loss_type: str) -> float:
    """Against the same eight rows in one micro-batch."""
    whole = Watched("llava", loss_type=loss_type).run()
    split = Watched("llava", loss_type=loss_type, per_device_train_batch_size=4, gradient_accumulation_steps=2).run()
    return relative_gap(split.recorder.steps[0], whole.recorder.steps[0])


def accumulation() -> Iterator[Case]:
    yield case(_accumulated, "grpo")
    if matches({"trl": ">=0.23"}, detect()):
        yield case(_accumulated, "dapo")


def _gradient(family: str, micro_batch: int, rank: int) -> Tensor:
    settings: dict[str, Any] = {"loss_type": "grpo", "use_cpu": True, "ddp_find_unused_parameters": False}
    trainer = Watched(family, dataset((1, 1, 0, 0)), per_device_train_batch_size=micro_batch, **settings)
    return trainer.run().recorder.steps[0].tolist()


def _two_ranks(family: str) -> float:
    """Rank 1 gets the rows with no image. The reference is the mean of two single runs, one for each rank's rows."""
    halves = [dataset((1, 1, 0, 0)).select(rows) for rows in ([0, 1], [2, 3])]
    runs = [Watched(family, half, per_device_train_batch_size=4, loss_type="grpo").run() for half in halves]
    right = torch.stack([run.recorder.steps[0] for run in runs]).mean(0).cpu()
    found = on_two_ranks(functools.partial(_gradient, family, 4), patience=5)
    return max(relative_gap(torch.tensor(each), right) for each in found)


def imageless_rank() -> Iterator[Case]:
    if _TAKES_LISTS:
        yield case(_two_ranks, "qwen2_5_vl")
