"""After new weights TRL clears vLLM's prefix cache, and leaves the cache of its vision tower's outputs.

An image that vLLM has seen before keeps the features that the old tower gave it.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.models import beneath_peft
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.ranks import stop_together
from vlfix._seams.trainers.rollout import rollout_through_vllm
from vlfix._seams.trainers.specs import VLLM
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer
from vlfix._seams.vllm import CLIENT, ENGINE

ID = "vllm-stale-features"


def clear_in_the_engine(call: Call, result: object) -> object:
    """Clears the engine's image features. It also serves TRL's own server, where that process has vlfix."""
    if clear := getattr(call.instance.llm_engine, "reset_encoder_cache", None):
        acted(__name__)
        clear()
    return result


def _trains_its_tower(trainer: Trainer) -> bool:
    """Says whether any weight outside the text model and its head is trained."""
    model = beneath_peft(bare_model(trainer))
    text = {id(weight) for part in (model.get_decoder(), model.get_output_embeddings()) for weight in part.parameters()}
    return any(weight.requires_grad and id(weight) not in text for weight in model.parameters())


def clear_in_the_server(call: Call, result: Any) -> object:
    client = call.instance
    response = client.session.post(f"{client.base_url}/reset_encoder_cache")
    acted(__name__, bool(response.ok))
    if not response.ok and (rollout := rollout_through_vllm()):  # on the first rank, which must not stop alone
        state_of(rollout.trainer).cache_reset_error = response.status_code
    return result


def check_the_server(call: Call) -> object:
    result, trainer, state = call.run(), call.instance, state_of(call.instance)
    if not rollout_through_vllm() or trainer.args.vllm_mode != "server" or "image" not in state.kinds:
        return result
    if not trainer.state.global_step or not state.is_first(check_the_server) or not _trains_its_tower(trainer):
        return result
    if is_loaded_within("trl", "<1.11"):
        # Nothing in this server's answers shows whether it has vlfix, or has dropped an image before it comes up again.
        warn("the vision tower trains, so start the server as `VLFIX=1 trl vllm-serve`. If you did, all is well.")
    complaints = [
        f"the vLLM server answered {status} when asked to forget its image features, and the vision tower trains. "
        'Upgrade vLLM, set vllm_mode="colocate", or freeze the tower and its projector.'
        for status in filter(None, [state.cache_reset_error])
    ]
    stop_together(trainer, ID, complaints)
    return result


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Sampling with vLLM while the vision tower or its projector trains, from an image that comes up again.",
    effect="vLLM samples with the features that older weights gave the image.",
    remedy="vLLM's cache of features is cleared with its prefix cache.",
    affects={"trl": ">=0.20", "vllm": ">=0.10"},
    feature=VLLM,
    harms=Subject.sees_images,
    requires=["vllm-prompts"],
    fixes=[
        Wrap(f"{ENGINE}.reset_prefix_cache", after=clear_in_the_engine),
        Wrap(f"{CLIENT}.reset_prefix_cache", after=clear_in_the_server, only_on={"trl": ">=1.11"}),
        *PLAN,
        AtTrainer("planning", around=check_the_server, place=places.Rollout.VLLM_FEATURES),
    ],
)
