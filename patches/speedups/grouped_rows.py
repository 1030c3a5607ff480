"""TRL shuffles a rollout's rows before it cuts them into micro-batches, so a group is spread over all of them.

The rows of one optimizer step are now sorted by group. The step keeps its rows, and the shuffle its random draws. That
is exact only where the loss is a sum over rows.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places, sharing
from vlfix._seams.context import context
from vlfix._seams.models import has_dropout, submodules
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import uses_liger
from vlfix._seams.trainers.specs import GRPO, RLOO
from vlfix._seams.upstream import Trainer

ID = "grouped-rows"
_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
_LOSSES = ("compute_loss", "_compute_loss")
_OF_THE_LOSS = ("loss_type", "top_entropy_quantile", "_entropy_bonus_enabled", "aux_loss_enabled")


def note_the_trainer(call: Call) -> object:
    with context.having(batching=call.instance):
        return call.run()


def _depends_on_the_split(trainer: Trainer) -> str | None:
    import torch

    steps, accumulated = trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps
    losses = [getattr(owner, name, None) for owner in (trainer, type(trainer)) for name in _LOSSES]
    reasons = {
        "this loss_type takes a mean over each micro-batch": getattr(trainer, "loss_type", "grpo")
        not in _SUMS_OVER_ROWS,
        "top_entropy_quantile ranks the tokens of each micro-batch": getattr(trainer, "top_entropy_quantile", 1) < 1,
        "the entropy bonus is a mean over each micro-batch": getattr(trainer, "_entropy_bonus_enabled", False),
        "the experts are balanced over each micro-batch": getattr(trainer, "aux_loss_enabled", False),
        "Liger's loss is not proved": uses_liger(trainer),
        "the trainer has a loss of its own": not all(
            str(getattr(loss, "__module__", "")).startswith(("trl.trainer.", "vlfix.")) for loss in filter(None, losses)
        ),
        "dropout would draw other masks for a row": has_dropout(trainer.model),
        "batch norm takes statistics of each micro-batch": any(
            isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in submodules(trainer.model)
        ),
        "optimizer steps and rollouts do not line up": steps % accumulated and accumulated % steps,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def sort_each_step(call: Call) -> None:
    trainer, batch, pieces = context.batching, call.get("tensor_dict"), call.get("num_chunks")
    if trainer is None or sharing.GROUP not in batch:
        return
    groups = batch[sharing.GROUP].tolist()
    size, of_one_step = len(groups) // pieces, min(pieces, trainer.args.gradient_accumulation_steps)
    if 1 in (size, of_one_step):
        return
    if reason := _depends_on_the_split(trainer):
        return disable(ID, reason)
    acted(__name__)
    order = sorted(range(len(groups)), key=lambda row: (row // (size * of_one_step), groups[row]))

    def in_order(values: Any) -> Any:
        if isinstance(values, list):
            return [values[row] for row in order]
        return values[order] if getattr(values, "ndim", 0) else values

    call.set("tensor_dict", {name: in_order(values) for name, values in batch.items()})


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Accumulating gradients over micro-batches of several prompts.",
    effect="A group's rows are spread over the micro-batches, which leaves each less to share.",
    remedy="Within one optimizer step, a group's rows go into the same micro-batches.",
    affects=sharing.RELEASES,
    requires=sharing.REQUIRES,
    trainers=sharing.TRAINERS,
    reorders_rows=True,
    fixes=[
        *sharing.FOLLOW,
        AtTrainer("batches", around=note_the_trainer, place=places.Batches.GROUPED_ROWS, reads=_OF_THE_LOSS),
        *(
            Wrap(
                f"{spec.module}:split_tensor_dict",
                trainer=spec.name,
                prepare=sort_each_step,
                needs=("tensor_dict", "num_chunks"),
                only_on={"trl": spec.releases},
            )
            for spec in (GRPO, RLOO)
        ),
    ],
)
