"""Probes of how images join the text."""

from collections.abc import Iterator

import torch

from ._case import Case, Tensor, case, gap, refusal, relative_gap
from ._families import FIRST_WORD, IMAGE, TILED, present
from ._models import Hardware, build, logits
from ._outside import FAMILY as OUTSIDE
from ._samples import Picture, padded, sample, samples


def _lost_placeholders(family: str) -> float:
    batch = padded(samples(family, [1, Picture(), 2], [3, Picture(), 2]))
    first = batch["input_ids"][0]
    first[first == IMAGE] = FIRST_WORD
    return refusal(lambda: logits(build(family), batch), "image", "placeholder", "truncat")


def _moved_placeholders(family: str) -> float:
    """The totals agree, but the second row's placeholders would take one of the first row's images."""
    batch = padded(samples(family, [Picture(), 1, Picture(), 2], [3, Picture(), 2]))
    batch["pixel_values"] = batch["pixel_values"].flip(0)
    return refusal(lambda: logits(build(family), batch), "image", "placeholder", "truncat")


def mismatched_counts() -> Iterator[Case]:
    for family in present(*TILED):
        yield case(_lost_placeholders, family)
        yield case(_moved_placeholders, family)
    yield case(_lost_placeholders, OUTSIDE)


def _first_of_two(family: str) -> float:
    """Up to the end of its first image, a sample scores as it does when it stops there."""
    whole, opening = sample(family, [2, Picture(), Picture(), 2]), sample(family, [2, Picture()])
    return gap(logits(build(family), whole.inputs)[:, : len(opening.ids)], logits(build(family), opening.inputs))


def later_images() -> Iterator[Case]:
    for family in present("gemma3"):
        yield case(_first_of_two, family)


def _uneven_rows(family: str) -> float:
    """Against the same rows in the other order."""
    rows = samples(family, [1, Picture(), Picture(), 2], [3, Picture(), 2])
    return gap(logits(build(family), padded(rows))[:, -1], logits(build(family), padded(rows[::-1]))[:, -1].flip(0))


def two_images_first() -> Iterator[Case]:
    yield case(_uneven_rows, "llava")


def _first_layer_features(family: str) -> float:
    """The tiny model's one intermediate layer is number 0, so its features are the encoder's input."""
    model = build(family)
    seen: dict[str, Tensor] = {}
    tower = next(module for name, module in model.named_modules() if name.endswith("vision_model"))
    tower.transformer.register_forward_pre_hook(lambda _, inputs: seen.update(entering=inputs[0]))
    tower.register_forward_hook(lambda _, __, output: seen.update(features=output[0]))
    logits(model, sample(family, [1, Picture(), 2]).inputs)
    first_tile = seen["features"][0, 0, 0, :, tower.hidden_size :]
    return gap(first_tile, seen["entering"][0, : len(first_tile)])


def intermediate_layers() -> Iterator[Case]:
    yield case(_first_layer_features, "mllama")


def _mixed_precision(family: str) -> float:
    model, batch = build(family), sample(family, [1, Picture(), 2]).inputs
    with torch.autocast(Hardware.device, torch.bfloat16):
        found = logits(model, batch)
    return relative_gap(found.float(), logits(model, batch))


def under_autocast() -> Iterator[Case]:
    for family in [*present(*TILED), OUTSIDE]:
        yield case(_mixed_precision, family, tolerance=0.1)
