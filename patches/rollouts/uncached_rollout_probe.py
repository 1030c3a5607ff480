"""The probe of uncached-rollout."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import TILED, present
from vlfix._lab.models import build, rollout
from vlfix._lab.samples import two_prompts


def _uncached(family: str) -> float:
    """Measures it against the cached rollout of an unpadded prompt, which needs no decode positions or padding mask."""
    model, batch = build(family).eval(), two_prompts(family)[0].inputs
    return gap(rollout(model, batch, use_cache=False)[1], rollout(model, batch)[1])


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "qwen3_vl", "llava", "mllama", *TILED):
        yield case(_uncached, family)
