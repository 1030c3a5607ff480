"""The probe of decode-positions."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.references import cached_rollout_error


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "qwen3_vl", "glm4v", "qwen3_5"):
        yield case(cached_rollout_error, family, name="cached")
