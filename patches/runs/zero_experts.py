"""ZeRO-3 needs every rank to call the same modules, and experts call their activation once for each one in use.

The activation has no weights, so it is taken out of the modules that ZeRO-3 follows. It computes what it did before.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.models import submodules
from vlfix._seams.trainers.ranks import is_in_lockstep
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.training import BEFORE_DISTRIBUTING
from vlfix._seams.upstream import Module


def _blocks_of_experts(model: Module) -> list[Module]:
    """Returns those that hold all their experts in one weight."""
    blocks = [part for part in submodules(model) if "gate_up_proj" in part._parameters and "act_fn" in part._modules]
    return [block for block in blocks if not block.act_fn.state_dict()]


def hide_the_activation(call: Call, model: Module) -> object:
    trainer = call.instance
    if trainer.is_deepspeed_enabled and is_in_lockstep(trainer):
        for block in _blocks_of_experts(trainer.model):
            acted(__name__)
            vars(block)["act_fn"] = block._modules.pop("act_fn")
    return model


FAULT = Fault(
    id="zero-experts",
    kind="crash",
    trigger="Training Qwen3-VL-MoE under ZeRO-3 on transformers 4.",
    setting="ZeRO-3",
    effect="The step crashes as soon as one rank's tokens use more experts than another's.",
    remedy="ZeRO-3 no longer counts the calls of the experts' activation.",
    affects={"transformers": ">=4.57,<5", "deepspeed": ">=0.9"},
    harms=lambda subject: _blocks_of_experts(subject.model),
    requires=["rollout-uneven-ranks", "checkpointing-settings"],
    feature=SEVERAL_RANKS,
    errors=["Detected a disagreement on list length between rank0 and rank1"],
    fixes=[Wrap(BEFORE_DISTRIBUTING, after=hide_the_activation, place=places.Distributing.EXPERTS)],
)
