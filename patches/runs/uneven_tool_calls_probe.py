"""The probe of uneven-tool-calls. It uses the stand-in that starts FSDP on a CPU."""

import functools
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.tool_calls import tool_step


def _error_of_a_rank(family: str, rank: int) -> float:
    calls = (0, 2) if rank else (1, 0)
    return tool_step(family, "s s", None, calls=calls, settings=sharding.arguments("fsdp2"))(None)


def _one_more_turn(family: str) -> float:
    return float(max(on_two_ranks(functools.partial(_error_of_a_rank, family), patience=10)))


def cases() -> Iterator[Case]:
    if has_trl(">=1.10") and RELEASE >= (5,):  # TRL's tools need it
        yield case(_one_more_turn, "qwen2_5_vl")
