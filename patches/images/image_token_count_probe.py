"""The probe of image-token-count."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, padded, samples


def _uneven_rows(family: str) -> float:
    """Measures a batch against the same rows in the other order."""
    rows = samples(family, [1, ImageGrid(), ImageGrid(), 2], [3, ImageGrid(), 2])
    return gap(logits(build(family), padded(rows))[:, -1], logits(build(family), padded(rows[::-1]))[:, -1].flip(0))


def cases() -> Iterator[Case]:
    yield case(_uneven_rows, "llava")
