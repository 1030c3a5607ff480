"""ZeRO-3 gathers a weight when its own module is called, and some weights are read without that call.

Linear attention reads its convolution's, and `generate` has LLaVA-OneVision read its `image_newline` before any
forward. DeepSpeed notices such a read only inside the engine's forward, which a rollout goes round. These weights are
small, and now stay gathered for the rollout.

TRL's fused head reads the head's weight. DeepSpeed misses that read if it has prefetched the weight, as it learns to
do from such a rollout, and then does not gather it for the backward pass.
"""

import weakref
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.models import is_model, submodules
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.rollout import Rollout, at_sampling
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Module, Trainer
from vlfix._seams.zero import forget_the_order_of_modules

_engines_that_have_yet_to_read: "weakref.WeakSet[Module]" = weakref.WeakSet()


def _read_directly(model: Module) -> list[Any]:
    parts = submodules(model)
    convolutions = [part.conv1d for part in parts if "conv1d" in part._modules and "A_log" in part._parameters]
    owners = [*convolutions, *(part for part in parts if is_model(type(part)))]
    return [weight for owner in owners for weight in owner.parameters(recurse=False)]


def _gather(trainer: Trainer) -> None:
    if not trainer.is_deepspeed_enabled or getattr(trainer.args, "ds3_gather_for_generation", True) or trainer.use_vllm:
        return
    _engines_that_have_yet_to_read.update([trainer.model_wrapped] if state_of(trainer).is_first(_gather) else [])
    for weight in [weight for weight in _read_directly(trainer.model) if hasattr(weight, "ds_id")]:
        weight.ds_persist = True  # each optimizer step still shards it again
        if weight.ds_status.name == "NOT_AVAILABLE":
            acted(__name__)
            weight.all_gather()


def keep_them_gathered(call: Call) -> None:
    _gather(call.instance)


def gather_them_for_each_turn(rollout: Rollout, _: Call) -> None:
    """DeepSpeed may release them in one turn all the same."""
    _gather(rollout.trainer)


def announce_the_read(call: Call) -> None:
    import torch

    trained = [weight for weight in call.args if hasattr(weight, "ds_id") and weight.requires_grad]
    for weight in trained if torch._C._current_graph_task_id() < 0 else ():  # the backward pass gathers it too
        from deepspeed.runtime.zero import parameter_offload, register_external_parameter

        # A checkpoint's replay ends early, and leaves its layers on this stack.
        running = parameter_offload.FWD_MODULE_STACK[-1]
        if id(weight) not in running._external_params and any(weight is held for held in running.parameters()):
            acted(__name__)
            register_external_parameter(running, weight)
        # DeepSpeed's record of the rollout lacks this weight, and it would raise at the next pass.
        for engine in [each for each in _engines_that_have_yet_to_read if running in submodules(each)]:
            _engines_that_have_yet_to_read.discard(engine)
            forget_the_order_of_modules(engine)


FAULT = Fault(
    id="zero-direct-reads",
    kind="crash",
    trigger="Sampling under ZeRO-3 with ds3_gather_for_generation=False, from Qwen3.5, OneVision or text alone.",
    setting="ZeRO-3",
    effect="The rollout or the backward pass crashes on a weight that is still sharded.",
    remedy="Weights that the model reads directly are gathered when they are needed.",
    affects={"transformers": ">=5.2", "trl": ">=0.20", "deepspeed": ">=0.9"},
    stock_runs=(),
    requires=["rollout-uneven-ranks"],
    feature=SEVERAL_RANKS,
    errors=[
        ErrorPattern(
            "Dimension out of range (expected to be in range of [-1, 0], but got 1)",
            inside=["causal_conv1d", "modeling_qwen3_5"],
            needs_a_traceback=True,
        ),
        ErrorPattern(
            "The expanded size of the tensor (64) must match the existing size (0) at non-singleton dimension 0",
            inside=["pack_image_features"],
            needs_a_traceback=True,
        ),
    ],
    fixes=[
        AtTrainer("rollout", check=keep_them_gathered, place=places.AtRollout.ZERO_DIRECT_READS),
        *at_sampling(gather_them_for_each_turn, places.Generate.ZERO_DIRECT_READS),
        Wrap("trl.trainer.utils:maybe_gather_lm_head_ctx", check=announce_the_read, only_on={"trl": ">=1.15"}),
    ],
)
