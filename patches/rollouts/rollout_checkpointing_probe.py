"""The probe of rollout-checkpointing."""

from collections.abc import Iterator

from vlfix._lab import outside
from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import MAIN, present
from vlfix._lab.models import build, enable_checkpointing, rollout
from vlfix._lab.samples import padded, two_prompts


def _checkpointed(family: str) -> float:
    model, batch = build(family), padded(two_prompts(family))
    right = rollout(model, batch)[1]
    enable_checkpointing(model)
    return gap(rollout(model, batch)[1], right)


def cases() -> Iterator[Case]:
    for family in [*present(*MAIN), outside.FAMILY]:
        yield case(_checkpointed, family)
