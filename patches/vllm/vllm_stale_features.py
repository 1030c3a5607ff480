"""After new weights TRL clears vLLM's prefix cache, and leaves the cache of its vision tower's outputs.

A picture that vLLM has seen before keeps the features that the old tower gave it.
"""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.subject import Subject
from vlfix._seams.vllm import CLIENT, ENGINE


def clear_in_the_engine(call: Call, result: Any) -> Any:
    """It also serves TRL's own server, where that process has vlfix."""
    if clear := getattr(call.instance.llm_engine, "reset_encoder_cache", None):
        clear()
    return result


def clear_in_the_server(call: Call, result: Any) -> Any:
    client = call.instance
    response = client.session.post(f"{client.base_url}/reset_encoder_cache")
    if not response.ok:
        warn(f"the vLLM server kept its pictures' features ({response.status_code}). Keep the vision tower frozen.")
    return result


FAULT = Fault(
    id="vllm-stale-features",
    kind="wrong",
    trigger="Sampling with vLLM while the vision tower or its projector trains, from a picture that comes up again.",
    effect="vLLM samples with the features that older weights gave the picture.",
    remedy="vLLM's cache of features is cleared with its prefix cache.",
    affects={"trl": ">=0.20", "vllm": ">=0.10"},
    harms=Subject.sees_pictures,
    requires=["vllm-prompts"],
    fixes=[
        Wrap(f"{ENGINE}.reset_prefix_cache", after=clear_in_the_engine),
        Wrap(f"{CLIENT}.reset_prefix_cache", after=clear_in_the_server, only_on={"trl": ">=1.11"}),
    ],
)
