"""TRL shuffles a rollout's rows before it cuts them into micro-batches, so a group is spread over all of them.

The rows of one optimizer step are now sorted by prompt, where that is cheaper than TRL's order. The step keeps its
rows, and the shuffle its random draws. That is exact only where the loss is a sum over rows.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places, sharing
from vlfix._seams.context import context
from vlfix._seams.models import submodules
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model, names_in_effect
from vlfix._seams.trainers.specs import GRPO, RLOO
from vlfix._seams.upstream import Trainer
from vlfix.patches.speedups import _decoders, _losses, _rows, zero_advantages
from vlfix.patches.speedups._prompts import has_whole_weights
from vlfix.patches.speedups._repeats import NEFTUNE, Repeats, has_neftune
from vlfix.patches.speedups._rows import RowSummary

ID = "grouped-rows"
_DESCRIPTION = "vlfix_rows"
"""In a batch: what `_rows` says of each row. It is shuffled with the others."""
_TOKENS_FOR_EACH_WIDTH = 6
"""A token costs a layer about as much as attending to this many times the layer's width in keys."""


def describe_the_rows(call: Call, batch: Any) -> object:
    trainer: Any = call.instance
    has_a_choice = min(trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps) > 1
    is_due = has_a_choice and trainer.model.training and context.batching is trainer and _rows.is_a_batch(batch)
    return batch | {_DESCRIPTION: _rows.of_a_batch(trainer, batch)} if is_due else batch


def note_the_trainer(call: Call) -> object:
    with context.having(batching=call.instance):
        return call.run()


def _depends_on_the_split(trainer: Trainer, size: int) -> str | None:
    import torch

    steps, accumulated = trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps
    has_batch_norm = any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in submodules(trainer.model))
    reasons = {
        NEFTUNE: has_neftune(trainer.model),
        "batch norm takes statistics of each micro-batch": has_batch_norm,
        "optimizer steps and rollouts do not line up": steps % accumulated and accumulated % steps,
    }
    # Micro-batches of one row stay what they are, in any order.
    is_only_an_order = size == 1 and _losses.is_trls_own(trainer, "compute_loss", "_compute_loss")
    of_the_loss = None if is_only_an_order else _losses.couples_its_rows(trainer)
    return of_the_loss or next((reason for reason, holds in reasons.items() if holds), None)


def _cost(rows: list[RowSummary], size: int, edge: int, width: int, carries: bool) -> float:
    """Estimates the decoder's work in tokens. Its attention still pads each micro-batch to its longest row."""
    total, earlier = 0.0, set[int]()
    for first in range(0, len(rows), size):
        live = [row for row in rows[first : first + size] if row.end > edge]
        prompts = {row.key: edge - row.start for row in live}
        longest = max((row.end - edge for row in live), default=0)
        total += sum(length for key, length in prompts.items() if key not in earlier)
        total += len(live) * longest * (longest + max(prompts.values(), default=0)) / (_TOKENS_FOR_EACH_WIDTH * width)
        earlier = set(prompts) if carries else earlier
    return total


def _cheaper_order(
    trainer: Trainer, rows: list[RowSummary], size: int, of_one_step: int, edge: int
) -> list[int] | None:
    rows = _rows.without_zero_advantages(rows, edge) if zero_advantages.is_in_force(trainer) else rows
    groups = Repeats([row.key for row in rows]).source
    order = sorted(
        range(len(rows)), key=lambda at: (at // (size * of_one_step), rows[at].end > edge, groups[at], rows[at].end)
    )
    if _decoders.decoder_hazard(trainer.model, trainer):  # only the tower gains, and the decoder may pad more
        trims = "permute_sequence_dict" in names_in_effect(trainer, "_prepare_inputs")
        return None if trims else order
    width, carries = (
        bare_model(trainer).config.get_text_config().hidden_size,
        has_whole_weights(trainer) and _losses.has_trls_step(trainer),
    )
    costs = [_cost(each, size, edge, width, carries) for each in ([rows[at] for at in order], rows)]
    return order if costs[0] < costs[1] else None


def sort_each_step(call: Call) -> None:
    trainer, batch, pieces = context.batching, call.get("tensor_dict"), call.get("num_chunks")
    if trainer is None or _DESCRIPTION not in batch:
        return
    batch = dict(batch)
    description = batch.pop(_DESCRIPTION)
    call.set("tensor_dict", batch)
    size, of_one_step = len(description) // pieces, min(pieces, trainer.args.gradient_accumulation_steps)
    if reason := _depends_on_the_split(trainer, size):
        return disable(ID, reason)
    (rows,) = _rows.read([description])
    if not (order := _cheaper_order(trainer, rows, size, of_one_step, batch["prompt_ids"].shape[1])):
        return
    acted(__name__)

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
        AtTrainer(
            "batches",
            around=note_the_trainer,
            place=places.Batches.GROUPED_ROWS,
            reads=(*_losses.OF_THE_LOSS, "permute_sequence_dict"),
        ),
        AtTrainer("rollout", after=describe_the_rows, place=places.AtRollout.GROUPED_ROWS),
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
