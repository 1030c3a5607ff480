"""TRL's fused losses read the head's weight themselves, and so go round FSDP2's hooks.

They gather a sharded weight with `full_tensor()`, whose backward pass takes it that every rank has the same gradient,
and keeps this rank's slice of its own. Each slice of the head then learns from one rank's tokens.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.models import beneath_peft, is_model, uses_fsdp
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Tensor

_WITH_THE_SAME_TOKENS = ("tp", "ep")
"""The axes of a device mesh along which the ranks do have the same gradient."""


def note_the_head(call: Call) -> object:
    trainer = call.instance
    accelerator = getattr(trainer, "accelerator", None)
    if accelerator is None or accelerator.num_processes == 1 or trainer.is_deepspeed_enabled:
        return call.run()
    if not uses_fsdp(trainer.model) or not hasattr(trainer.model, "config"):
        return call.run()
    model = beneath_peft(bare_model(trainer))
    with context.having(sharded_head=model.get_output_embeddings() if is_model(type(model)) else None):
        return call.run()


def _is_of_the_head(weight: Tensor) -> bool:
    head = context.sharded_head
    return head is not None and any(weight is of_the_head for of_the_head in head.parameters())


def average_over_the_ranks(call: Call) -> None:
    import torch

    weight = call.instance
    takes_a_gradient = weight.requires_grad and torch.is_grad_enabled()
    if takes_a_gradient and call.get("grad_placements") is None and _is_of_the_head(weight):
        from torch.distributed.tensor import Partial, Replicate

        axes = weight.device_mesh.mesh_dim_names or [None] * weight.device_mesh.ndim
        call.set("grad_placements", [Replicate() if axis in _WITH_THE_SAME_TOKENS else Partial("avg") for axis in axes])


def count_it(call: Call, whole: Tensor) -> Tensor:
    """A gradient of zero, as after clipping every token, is the same on stock."""
    if whole.requires_grad and _is_of_the_head(call.instance):
        whole.register_hook(lambda gradient: acted(__name__, gradient.detach().any()))
    return whole


FAULT = Fault(
    id="sharded-head",
    kind="wrong",
    trigger="A full fine-tune under FSDP2, of a model whose head is not tied to its embeddings.",
    setting="FSDP2",
    effect="Under FSDP2, each slice of the head learns from one rank's tokens only.",
    remedy="The head's gradient is averaged over the ranks, as FSDP2 does for every other weight.",
    affects={"trl": ">=1.4"},
    stock_runs=[{"trl": ">=1.15"}],
    feature=SEVERAL_RANKS,
    fixes=[
        EachClass("compute_loss", target=TRAINER, around=note_the_head, place=places.Loss.SHARDED_HEAD),
        Wrap(
            "torch.distributed.tensor._api:DTensor.full_tensor",
            prepare=average_over_the_ranks,
            after=count_it,
            needs=("grad_placements",),
        ),
    ],
)
