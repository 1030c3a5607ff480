"""Under DeepSpeed and FSDP, a rank whose micro-batch has no image skips the tower, and the others wait for it there.

That rank now adds a blank image after the end of its last row. No scored token can see it, so its gradient is zero.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import errors, places
from vlfix._seams.balancing import outside_the_balancing_loss
from vlfix._seams.models import beneath_peft, trains_its_tower
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import offline, tickets
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.ranks import from_all_ranks, is_in_lockstep
from vlfix._seams.trainers.samples import Sample, blank
from vlfix._seams.trainers.specs import OFFLINE, SEVERAL_RANKS
from vlfix._seams.upstream import Module, Tensor

_FILLERS = {"labels": -100, "attention_mask": 0, "completion_mask": 0}


def _kinds_in(batch: Any) -> frozenset[str]:
    if tickets.are_tickets(pixels := batch.get("pixel_values")):
        return frozenset(kind for stub in tickets.stubs_of(pixels) for kind in stub.sample.kinds)
    names = [name for name in batch if "pixel_values" in name or "patches" in name]
    return frozenset("video" if "video" in name else "image" for name in names)


def _append(batch: dict[str, Any], prefix: str, tokens: dict[str, Tensor], pad_id: int) -> None:
    """Writes the tokens after the last real one of the last row, and widens each per-token input to hold them."""
    ids, length = batch[prefix + "input_ids"], len(tokens["input_ids"])
    start = int(batch[prefix + "attention_mask"][-1].sum())
    tokens = tokens | {"attention_mask": ids.new_ones(length)}
    for name, filler in (dict.fromkeys(tokens, 0) | _FILLERS | {"input_ids": pad_id}).items():
        if (old := batch.get(prefix + name)) is None and name not in tokens:
            continue
        like = tokens[name][None] if old is None else old
        grown = like.new_full((len(ids), max(ids.shape[1], start + length), *like.shape[2:]), filler, device=ids.device)
        if old is not None:
            grown[:, : ids.shape[1]] = old
        if name in tokens:
            grown[-1, start : start + length] = tokens[name]
        batch[prefix + name] = grown


def _add_blank_media(call: Call) -> None:
    trainer = call.instance
    if trainer.accelerator.num_processes == 1 or not (collation := offline.collation_of(trainer.data_collator)):
        return
    # With whole weights, only the reduction of the tower's gradients waits for it.
    is_reduced = trainer.is_deepspeed_enabled and trainer.model.training
    if not is_in_lockstep(trainer) and not (is_reduced and trains_its_tower(beneath_peft(bare_model(trainer)))):
        return
    batch = dict(call.get("inputs"))
    on_each_rank = from_all_ranks(trainer, [kinds := _kinds_in(batch)])
    if len(set(on_each_rank)) > 1 and "input_ids" not in batch:
        raise ValueError(
            "vlfix: one rank's micro-batch lacks the media that another's has, and with sharded weights they would "
            "wait for each other for ever. Give every row the same kind of media, or use DPO on TRL 0.29 or later."
        )
    for kind in sorted(frozenset[str]().union(*on_each_rank) - kinds):
        acted(__name__)
        sample = collation.encoder.showing(blank(kind))
        encoded = collation.encoder.encode([*(Sample() for _ in batch["input_ids"][1:]), sample])
        for prefix in [prefix for prefix in ("", "KL_") if prefix + "input_ids" in batch]:
            _append(batch, prefix, encoded.tokens[sample], collation.processor.tokenizer.pad_token_id)
        batch |= trainer._prepare_input(encoded.media)
        call.set("inputs", batch)


def with_blank_media(call: Call) -> object:
    import torch

    given = call.get("inputs")
    _add_blank_media(call)
    if call.get("inputs") is given or not getattr(call.instance, "aux_loss_enabled", False):
        return call.run()
    real = int(given["attention_mask"][-1].sum())

    def with_a_mask_of_its_own(_: Module, args: object, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The batch's also serves the reference model, which needs it whole."""
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].clone()}

    def mask_the_blanks(mask: Tensor) -> None:
        if torch.is_grad_enabled():
            mask[-1, real:] = 0

    with (
        call.get("model").register_forward_pre_hook(with_a_mask_of_its_own, with_kwargs=True, prepend=True),
        outside_the_balancing_loss(beneath_peft(bare_model(call.instance)), mask_the_blanks),
    ):
        return call.run()


_AT_THE_LOSS: dict[str, Any] = {
    "around": with_blank_media,
    "place": places.Loss.BLANK_MEDIA,
    "needs": ("model", "inputs"),
}
FAULT = Fault(
    id="offline-imageless-rank",
    kind="crash",
    trigger="Running SFT, DPO or KTO under DeepSpeed or FSDP, with some rows that have no image.",
    setting="sharding beside rows without an image",
    effect="A rank whose micro-batch has no image leaves the others waiting, and the job hangs.",
    remedy="That rank runs the tower on a blank image, whose gradient is zero.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    errors=[ErrorPattern(errors.UNLIKE_COLLECTIVES, inside=errors.IN_AN_OFFLINE_TRAINER)],
    stock_runs=(),
    trainers=OFFLINE,
    feature=SEVERAL_RANKS,
    requires=["offline-media", "accumulation-weights"],
    fixes=[
        AtTrainer("offline loss", **_AT_THE_LOSS),
        AtTrainer("early prediction", **_AT_THE_LOSS),
        # Where an override calls `super()`, the second call finds that every rank has the same media.
        InOverrides("offline loss", **_AT_THE_LOSS),
    ],
)
