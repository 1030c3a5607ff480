"""The probe of sliding-cache."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.references import cached_rollout_error


def cases() -> Iterator[Case]:
    for family in present("gemma3"):
        yield case(cached_rollout_error, family, name="cached")
