"""The probe of merger-mismatch."""

from collections.abc import Iterator

from vlfix._lab import outside
from vlfix._lab.case import Case, case, refusal
from vlfix._lab.families import TILED, present
from vlfix._lab.families.parts import FIRST_WORD, IMAGE
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, padded, samples


def _lost_placeholders(family: str) -> float:
    batch = padded(samples(family, [1, ImageGrid(), 2], [3, ImageGrid(), 2]))
    first = batch["input_ids"][0]
    first[first == IMAGE] = FIRST_WORD
    return refusal(lambda: logits(build(family), batch), "image", "placeholder", "truncat")


def _moved_placeholders(family: str) -> float:
    """Measures rows whose totals agree, but whose second row's placeholders would take an image of the first."""
    batch = padded(samples(family, [ImageGrid(), 1, ImageGrid(), 2], [3, ImageGrid(), 2]))
    batch["pixel_values"] = batch["pixel_values"].flip(0)
    return refusal(lambda: logits(build(family), batch), "image", "placeholder", "truncat")


def cases() -> Iterator[Case]:
    for family in present(*TILED):
        yield case(_lost_placeholders, family)
        yield case(_moved_placeholders, family)
    yield case(_lost_placeholders, outside.FAMILY)
