"""A completion whose advantage is exactly zero adds nothing to the gradient, unless the loss has a KL term.

It is now masked, as TRL masks a truncated one, and `shared-prompt` then leaves its tokens out.
"""

from vlfix._engine import selection
from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import Fault
from vlfix._seams import places, sharing
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.upstream import Trainer
from vlfix.patches.speedups import _decoders, _losses, _rows

ID = "zero-advantages"


def _obstacle(trainer: Trainer) -> str | None:
    if _losses.has_a_kl_term(trainer):
        return "the KL term gives every row a gradient"
    return _losses.couples_its_rows(trainer) or _decoders.decoder_hazard(trainer.model, trainer)


def is_in_force(trainer: Trainer) -> bool:
    return any(fault.id == ID for fault in selection.patched_faults()) and not _obstacle(trainer)


def mask_those_completions(call: Call) -> object:
    trainer, batch = call.instance, call.get("inputs")
    if not trainer.model.training or not _rows.is_a_batch(batch) or "advantages" not in batch:
        return call.run()
    if reason := _obstacle(trainer):
        disable(ID, reason)
        return call.run()
    counts = (batch["advantages"].reshape(len(batch["completion_mask"]), -1) != 0).any(1, keepdim=True)
    # A tool's image would still be among the batch's, with no token left to take its features.
    counts = counts | _rows.are_placeholders(trainer, batch["completion_ids"]).any(1, keepdim=True)
    acted(__name__, ~counts)
    call.set("inputs", {**batch, "completion_mask": batch["completion_mask"] * counts})
    with sharing.within(skips_zero_advantages=True):
        loss = call.run()
    # TRL logs an entropy of 0 for a micro-batch with no token, which would pull the step's mean down.
    if (entropies := trainer._metrics["train"].get("entropy")) and entropies[-1] == 0:
        entropies.pop()
        if not entropies:
            del trainer._metrics["train"]["entropy"]
    return loss


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Training with beta=0 on groups whose completions all earn the same reward.",
    effect="The loss scores those completions, and their gradient is exactly zero.",
    remedy="They are left out of the loss, and out of the logged entropy.",
    affects=sharing.RELEASES,
    requires=(*sharing.REQUIRES, "shared-prompt"),
    trainers=sharing.TRAINERS,
    reorders_rows=True,
    fixes=[
        *sharing.FOLLOW,
        AtTrainer(
            "loss",
            around=mask_those_completions,
            place=places.Loss.ZERO_ADVANTAGES,
            reads=(*_losses.OF_THE_LOSS, "_metrics"),
        ),
    ],
)
