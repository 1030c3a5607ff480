"""The probe of training-positions."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.models import build, logits
from vlfix._lab.references import rope_index_of
from vlfix._lab.samples import padded, two_prompts


def _left_to_the_model(family: str) -> float:
    batch = padded(two_prompts(family))
    right = logits(build(family), batch, position_ids=rope_index_of(build(family), batch))
    return gap(logits(build(family), batch)[:, -3:], right[:, -3:])


def cases() -> Iterator[Case]:
    for family in present(*M_ROPE):
        yield case(_left_to_the_model, family)
