"""The probe of stale-positions."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.models import build, logits, rollout
from vlfix._lab.samples import ImageGrid, padded, sample, two_prompts


def _after_rollout(family: str, content: str) -> float:
    batch = sample(family, [2, ImageGrid(3, 2), 3] if content == "image" else [7]).inputs
    model = build(family)
    rollout(model, padded(two_prompts(family)), 2)
    return gap(logits(model, batch), logits(build(family), batch))


def cases() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_after_rollout, family, "image")
        yield case(_after_rollout, family, "text")
