"""The probe of tower-attention."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.steps.batches import batch_error


def cases() -> Iterator[Case]:
    for family in present("minimax_m3_vl"):
        yield case(batch_error, family, "s w")
