"""The two ways from a trainer to vLLM. Their fixes wait for the user's run to import it."""

import functools
from collections.abc import Callable
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Fix, Wrap
from vlfix._seams import places
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.rollout import Rollout, rollout_through_vllm

ENGINE = "vllm.entrypoints.llm:LLM"
CLIENT = "trl.generation.vllm_client:VLLMClient"
_EARLY_CLIENT = "trl.extras.vllm_client:VLLMClient"


Edit = Callable[[Rollout, Call], Any]


def in_rollouts(target: str, edit: Edit, **fix: Any) -> Fix:
    @functools.wraps(edit)
    def around(call: Call) -> object:
        return edit(rollout, call) if (rollout := rollout_through_vllm()) else call.run()

    return Wrap(target, around=around, **fix)


def at_the_engine(edit: Edit, place: places.Vllm) -> list[Fix]:
    """Returns the fixes that run `edit` round a colocated engine's `generate`."""
    return [*PLAN, in_rollouts(f"{ENGINE}.generate", edit, place=place, needs=("prompts", "sampling_params"))]


def at_the_client(edit: Edit, place: places.Vllm) -> list[Fix]:
    """Returns the fixes that run `edit` round the request to a server, which only the first rank makes."""
    homes = {CLIENT: ">=0.28", _EARLY_CLIENT: "<0.28"}
    return [in_rollouts(f"{home}.generate", edit, place=place, only_on={"trl": trl}) for home, trl in homes.items()]
