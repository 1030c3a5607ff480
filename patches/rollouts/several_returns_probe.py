"""The probe of several-returns."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import build, rollout
from vlfix._lab.samples import ImageGrid, padded, samples


def _two_of_each(family: str) -> float:
    model = build(family).eval()
    batch = padded(samples(family, [1, ImageGrid(), 1, ImageGrid(), 1], [2, ImageGrid(), 3]))
    right = rollout(model, batch, 1)[1].repeat_interleave(2, 0)
    return gap(rollout(model, batch, 1, do_sample=True, num_return_sequences=2)[1], right)


def cases() -> Iterator[Case]:
    for family in present("llava", "qwen2_vl", "gemma3"):
        yield case(_two_of_each, family)
