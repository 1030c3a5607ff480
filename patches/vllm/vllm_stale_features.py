"""After new weights, TRL before 1.21 clears vLLM's prefix cache, and leaves the cache of its vision tower's outputs.

An image that vLLM has seen before keeps the features that the old tower gave it.
"""

import zlib
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.models import beneath_peft, trains_its_tower
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.ranks import from_all_ranks, stop_together
from vlfix._seams.trainers.rollout import Rollout, rollout_through_vllm
from vlfix._seams.trainers.samples import source_of
from vlfix._seams.trainers.specs import VLLM
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.upstream import Trainer
from vlfix._seams.vllm import CLIENT, ENGINE

ID = "vllm-stale-features"
_HEADER = "x-vlfix"
_SMALLEST_CACHE = 8192
"""In tokens. vLLM's cache of features is at least its `max_num_batched_tokens`, whose default on a GPU is no less."""


def clear_in_the_engine(call: Call, result: object) -> object:
    """Clears the engine's image features. It also serves TRL's own server, where that process has vlfix."""
    if clear := getattr(call.instance.llm_engine, "reset_encoder_cache", None):
        acted(__name__)
        clear()
    return result


def clear_in_the_server(call: Call, result: Any) -> object:
    client = call.instance
    response = client.session.post(f"{client.base_url}/reset_encoder_cache")
    acted(__name__, bool(response.ok))
    if not response.ok and (rollout := rollout_through_vllm()):  # on the first rank, which must not stop alone
        state_of(rollout.trainer).cache_reset_error = response.status_code
    return result


def announce_the_fix(call: Call) -> None:
    """Has TRL's own server say, in each answer's headers, that it forgets its features."""
    paths = {getattr(route, "path", None) for route in getattr(call.get("app"), "routes", ())}
    if {"/reset_prefix_cache/", "/update_named_param/"} <= paths:
        call.set("headers", [*(call.get("headers") or ()), (_HEADER, ID)])


@once_per_trainer
def _server_has_the_fix(trainer: Trainer) -> bool:
    client = getattr(getattr(trainer, "vllm_generation", trainer), "vllm_client", None)  # only the first rank has one
    answers = [client.session.get(f"{client.base_url}/health/").headers.get(_HEADER)] if client else []
    return ID in from_all_ranks(trainer, answers)


def _tokens_since_a_repeat(rollout: Rollout, prompts: list[list[int]]) -> int | None:
    """Returns the most tokens that vLLM can have encoded since it saw an image of this rollout with older weights."""
    state, step = state_of(rollout.trainer), rollout.trainer.state.global_step
    sources = [list(map(source_of, sample.media("image"))) for sample in rollout.samples]
    keys = [
        tuple(zlib.crc32(getattr(each, "tobytes", str(each).encode)()) for each in row_images) for row_images in sources
    ]
    rows = dict(from_all_ranks(rollout.trainer, list(zip(keys, map(len, prompts), strict=False))))
    sent = state.tokens_sent_to_the_server + sum(rows.values())
    earlier = [
        state.images_on_the_server[key] for row_keys in rows for key in row_keys if key in state.images_on_the_server
    ]
    for key in [key for row_keys in rows for key in row_keys]:
        if state.images_on_the_server.get(key, (None, 0))[0] != step:
            state.images_on_the_server[key] = step, state.tokens_sent_to_the_server
    state.tokens_sent_to_the_server = sent
    return min((sent - before for seen_in, before in earlier if seen_in != step), default=None)


def _complaints_of_trls_server(rollout: Rollout, result: Any) -> list[str]:
    prompts = result[0] if isinstance(result, tuple) else result["prompt_ids"]
    if _server_has_the_fix(rollout.trainer) or (tokens := _tokens_since_a_repeat(rollout, prompts)) is None:
        return []
    cause = "an image has come up again while the vision tower trains, and the vLLM server"
    remedy = 'Start it as `VLFIX=1 trl vllm-serve`, set vllm_mode="colocate", or freeze the tower and its projector.'
    if tokens <= _SMALLEST_CACHE:
        return [f"{cause} has kept the features that older weights gave it. {remedy}"]
    if state_of(rollout.trainer).is_first(_complaints_of_trls_server):
        warn(f"{cause} may have kept the features that older weights gave it. {remedy}")
    return []


def check_the_server(call: Call) -> object:
    result, trainer, state = call.run(), call.instance, state_of(call.instance)
    if not (rollout := rollout_through_vllm()) or trainer.args.vllm_mode != "server" or "image" not in state.kinds:
        return result
    if not trains_its_tower(beneath_peft(bare_model(trainer))):
        return result
    complaints = [
        f"the vLLM server answered {status} when asked to forget its image features, and the vision tower trains. "
        'Upgrade vLLM, set vllm_mode="colocate", or freeze the tower and its projector.'
        for status in filter(None, [state.cache_reset_error] * bool(trainer.state.global_step))
    ]
    is_trls_server = is_loaded_within("trl", "<1.11")
    stop_together(trainer, ID, _complaints_of_trls_server(rollout, result) if is_trls_server else complaints)
    return result


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Sampling with vLLM while the vision tower or its projector trains, from an image that comes up again.",
    effect="vLLM samples with the features that older weights gave the image.",
    remedy="vLLM's cache of features is cleared with its prefix cache.",
    affects={"trl": ">=0.20,<1.21", "vllm": ">=0.10"},
    feature=VLLM,
    harms=Subject.sees_images,
    requires=["vllm-prompts"],
    fixes=[
        Wrap(f"{ENGINE}.reset_prefix_cache", after=clear_in_the_engine),
        Wrap(f"{CLIENT}.reset_prefix_cache", after=clear_in_the_server, only_on={"trl": ">=1.11"}),
        Wrap(
            "uvicorn.config:Config.__init__",
            prepare=announce_the_fix,
            place=places.Server.HEADERS,
            needs=("app", "headers"),
            only_on={"trl": "<1.11"},
        ),
        *PLAN,
        AtTrainer("planning", around=check_the_server, place=places.AtRollout.VLLM_FEATURES),
    ],
)
