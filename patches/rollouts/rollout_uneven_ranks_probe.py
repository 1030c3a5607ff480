"""The probe of rollout-uneven-ranks."""

import functools
from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import build, rollout
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.samples import padded, two_prompts


def _stop_early_on_rank_0(family: str, use_cache: bool, rank: int) -> float:
    model, batch = build(family), padded(two_prompts(family))
    right = rollout(model, batch, 2 + 3 * rank, use_cache=use_cache)[1]
    return gap(rollout(model, batch, 2 + 3 * rank, use_cache=use_cache, synced_gpus=True)[1], right)


def _uneven(family: str, cache: str) -> float:
    build(family)  # imports the model once, before the ranks fork
    return float(max(on_two_ranks(functools.partial(_stop_early_on_rank_0, family, cache == "cached"))))


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "idefics3", "mllama"):
        yield case(_uneven, family, "uncached")
        yield case(_uneven, family, "cached")
