"""The probe of image-attention."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import build, logits
from vlfix._lab.samples import Picture, sample


def _first_of_two(family: str) -> float:
    """Up to the end of its first image, a sample scores as it does when it stops there."""
    whole, opening = sample(family, [2, Picture(), Picture(), 2]), sample(family, [2, Picture()])
    return gap(logits(build(family), whole.inputs)[:, : len(opening.ids)], logits(build(family), opening.inputs))


def cases() -> Iterator[Case]:
    for family in present("gemma3"):
        yield case(_first_of_two, family)
