"""The loss and the other scoring passes run each prompt once for every completion, and every padded position.

A decoder layer treats each token by itself, apart from attention. So it now gets one row of the real tokens, with each
prompt once, and its attention puts the rows together again. A prompt that goes on into the next micro-batch is kept
for it. No forward is copied.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import Fault
from vlfix._seams import places, sharing
from vlfix._seams.checkpointing import is_wrapped
from vlfix._seams.context import context
from vlfix._seams.models import submodules
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.continuation import has_two_way_prefix
from vlfix._seams.trainers.specs import spec_of
from vlfix._seams.trainers.state import once_per_trainer
from vlfix._seams.training import checkpointed_layers
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix.patches.speedups import _decoders, _losses, _rows
from vlfix.patches.speedups._passes import ID, Carry, ScoringCall, SharedPasses, backbone_of
from vlfix.patches.speedups._prompts import has_whole_weights
from vlfix.patches.speedups._rows import RowSummary


@dataclass
class _MicroBatch:
    tensors: dict[str, tuple[Tensor, int]]
    """Each with its version, so that an edit shows without a look at any value."""
    rows: list[RowSummary]
    next_rows: list[RowSummary]


@dataclass
class _Plans:
    buffered: object = None
    micro_batches: dict[int, _MicroBatch] = field(default_factory=dict)
    """By the id of each one's prompts."""
    in_the_loss: _MicroBatch | None = None
    is_unedited: bool = False
    carry: Carry = field(default_factory=Carry)
    run: object = None
    """The `TrainerState` of the call to `train` that the carry belongs to."""
    scoring: ScoringCall | None = None


@once_per_trainer
def _plans(_: Trainer) -> _Plans:
    return _Plans()


def _tensors_of(batch: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
    return {name: (value, value._version) for name, value in batch.items() if getattr(value, "ndim", 0)}


def plan_the_micro_batches(call: Call, inputs: object) -> object:
    """Reads all that is needed of a rollout's micro-batches, in one go."""
    trainer, plans = call.instance, _plans(call.instance)
    buffered = trainer._buffered_inputs
    if buffered is plans.buffered or not trainer.model.training:
        return inputs
    plans.buffered, plans.micro_batches = buffered, {}
    if isinstance(buffered, list) and all(map(_rows.is_a_batch, buffered)) and _decoders.decoder_of(trainer.model):
        described = _rows.read([_rows.of_a_batch(trainer, batch) for batch in buffered])
        for batch, rows, next_rows in zip(buffered, described, [*described[1:], []], strict=True):
            plans.micro_batches[id(batch["prompt_ids"])] = _MicroBatch(_tensors_of(batch), rows, next_rows)
    return inputs


def hand_the_gradients_back(call: Call) -> object:
    trainer, plans, batch = call.instance, _plans(call.instance), call.get("inputs")
    if not trainer.model.training or not _rows.is_a_batch(batch) or not _losses.has_trls_step(trainer):
        return call.run()
    if plans.run is not trainer.state:  # an earlier run was stopped in the middle of a step
        plans.run, plans.carry = trainer.state, Carry()
    plans.in_the_loss = planned = plans.micro_batches.get(id(batch["prompt_ids"]))
    found = _tensors_of(batch)
    plans.is_unedited = planned is not None and all(
        name in found and found[name][0] is tensor and found[name][1] == version
        for name, (tensor, version) in planned.tensors.items()
    )
    carry, earlier = plans.carry, list(plans.carry.open)
    try:
        loss = call.run()
    finally:
        plans.in_the_loss = None
    if trainer.accelerator.sync_gradients or (earlier and planned is None):
        carry.closed, carry.open = carry.closed + carry.open, []
    pairs, carry.closed = [pair for prompts in carry.closed for pair in prompts.gathered()], []
    from vlfix.patches.speedups._hand_back import sum_in_place, with_gradients

    loss = with_gradients(loss, pairs) if pairs else loss
    if carry.has_been_used and not hasattr(trainer.model, "peft_config"):  # an adapter's gradients are small
        sum_in_place(loss)
    return loss


def _may_take_two_passes(trainer: Trainer, model: Module) -> bool:
    """The tower then sees other images together, and a prompt's keys leave their layer's checkpoint."""
    import torch

    parts = submodules(model)
    if not has_whole_weights(trainer) or has_two_way_prefix(trainer.processing_class):
        return False
    if any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in parts):
        return False
    return not torch.is_grad_enabled() or not (
        checkpointed_layers(model, reentrant=True) or any(map(is_wrapped, parts))
    )


def _must_reach_the_tower(trainer: Trainer, model: Module, decoder: Module) -> bool:
    import torch

    if not torch.is_grad_enabled():
        return False
    of_the_decoder = set(map(id, decoder.parameters()))
    weights = [w for w in backbone_of(model, decoder).parameters() if w.requires_grad and id(w) not in of_the_decoder]
    is_reduced = trainer.accelerator.num_processes > 1 and trainer.accelerator.sync_gradients
    return bool(weights) and (is_reduced or all(weight.grad is None for weight in weights))


def _obstacle(trainer: Trainer, model: Module) -> str | None:
    if reason := _decoders.decoder_hazard(model, trainer):
        return reason
    mixers = _decoders.mixers_of(_decoders.decoder_of(model))  # type: ignore[arg-type]
    is_causal = all(getattr(mixer, "is_causal", True) for mixer in mixers)
    return None if is_causal or has_two_way_prefix(trainer.processing_class) else "a prompt attends to its completion"


def _rows_of(call: Call, plans: _Plans, edge: int) -> tuple[list[RowSummary], list[RowSummary] | None]:
    """Returns the call's rows and, if they are those of the planned micro-batch, the next one's."""
    trainer, planned = call.instance, plans.in_the_loss
    rows, next_rows = (planned.rows, planned.next_rows) if planned else ([], [])
    if context.sharing and context.sharing.skips_zero_advantages:
        rows, next_rows = (_rows.without_zero_advantages(each, edge) for each in (rows, next_rows))
    rows = [row._replace(has_no_advantage=0) for row in rows]
    steps = filter(None, (spec_of(trainer).method("scoring"), spec_of(trainer).method("hidden states")))
    if planned and plans.is_unedited and _losses.is_trls_own(trainer, *steps):
        return rows, next_rows
    ids, mask = call.get("input_ids"), call.get("attention_mask")
    (found,) = _rows.read([_rows.described(trainer, call.by_name(), ids, mask, call.get("logits_to_keep"))])
    return found, next_rows if found == rows else None


def plan_the_call(call: Call) -> None:
    import torch

    trainer, plans, model = call.instance, _plans(call.instance), sharing.scored_model(call)
    plans.scoring, width, kept = None, call.get("input_ids").shape[1], call.get("logits_to_keep")
    if not isinstance(kept, int) or not 0 < kept < width or call.get("attention_mask") is None:
        return
    if reason := _obstacle(trainer, model):
        return disable(ID, reason)
    decoder, (rows, next_rows) = _decoders.decoder_of(model), _rows_of(call, plans, width - kept)
    assert decoder is not None
    # The prompts that are kept are the policy's. A subclass may score a teacher with gradients too.
    is_planned = next_rows is not None and torch.is_grad_enabled() and decoder is _decoders.decoder_of(trainer.model)
    plans.scoring = ScoringCall(
        decoder,
        rows,
        width - kept,
        has_two_passes=(is_planned or not torch.is_grad_enabled()) and _may_take_two_passes(trainer, model),
        has_a_two_way_prompt=has_two_way_prefix(trainer.processing_class),
        carry=plans.carry if is_planned else Carry(),
        next_rows=next_rows if next_rows and is_planned and not trainer.accelerator.sync_gradients else [],
        must_reach_the_tower=_must_reach_the_tower(trainer, model, decoder),
    )


def run_each_prompt_once(chunk: Call) -> object:
    plans = _plans(chunk.instance)
    if (scoring := plans.scoring) is None:
        return chunk.run()
    end = scoring.done + len(chunk.get("input_ids"))
    with SharedPasses(scoring, chunk).hooked(backbone_of(sharing.scored_model(chunk), scoring.decoder)):
        result = chunk.run()
    scoring.done = end
    plans.scoring = scoring if end < len(scoring.rows) else None
    return result


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Scoring several completions of a prompt, or completions of unequal lengths.",
    effect="The loss, and the old and reference log-probs, run a prompt once for each completion, and run the padding.",
    remedy="Each prompt passes through the model once, its completions attend to it, and no layer runs padding.",
    affects=sharing.RELEASES,
    requires=(*sharing.REQUIRES, "grouped-rows"),
    trainers=sharing.TRAINERS,
    fixes=[
        *sharing.FOLLOW,
        AtTrainer(
            "batches", after=plan_the_micro_batches, place=places.Batches.SHARED_PROMPT, reads=("_buffered_inputs",)
        ),
        AtTrainer("loss", around=hand_the_gradients_back, place=places.Loss.SHARED_PROMPT),
        *(
            AtTrainer(step, prepare=plan_the_call, around=run_each_prompt_once, place=places.Scoring.SHARED_PROMPT)
            for step in ("scoring", "hidden states")
        ),
    ],
)
