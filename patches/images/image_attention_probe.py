"""The probe of image-attention."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, sample


def _first_of_two(family: str) -> float:
    """Measures a sample, up to the end of its first image, against the same sample cut off there."""
    whole, opening = sample(family, [2, ImageGrid(), ImageGrid(), 2]), sample(family, [2, ImageGrid()])
    return gap(logits(build(family), whole.inputs)[:, : len(opening.ids)], logits(build(family), opening.inputs))


def cases() -> Iterator[Case]:
    for family in present("gemma3"):
        yield case(_first_of_two, family)
