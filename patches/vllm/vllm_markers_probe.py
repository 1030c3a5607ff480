"""The probe of vllm-markers."""

from collections.abc import Iterator

from vlfix._lab.case import Case
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.configs import VOCABULARY
from vlfix._lab.steps.plan import Plan
from vlfix._lab.vllm_runs import vllm_cases, vllm_trainer, worst_gap


def _favoured_marker(family: str) -> float:
    """Measures a rollout in which the user's bias leaves the policy two tokens, of which one is the marker."""
    marker = tiny(family)[0].config.image_token_id
    bias = {token: -100.0 for token in range(VOCABULARY) if token not in (5, marker)}
    plan = Plan(family, ["s", "w"], settings={"generation_kwargs": {"logit_bias": bias}, "max_completion_length": 16})
    return worst_gap(vllm_trainer(plan))


def cases() -> Iterator[Case]:
    yield from vllm_cases(_favoured_marker, "qwen2_5_vl")
