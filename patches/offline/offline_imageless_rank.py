"""Under DeepSpeed and FSDP, a rank whose micro-batch has no image skips the tower, and the others wait for it there.

That rank now adds a blank image after the end of its last row. No scored token can see it, so its gradient is zero.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.models import uses_fsdp
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import offline, tickets
from vlfix._seams.trainers.ranks import from_all_ranks
from vlfix._seams.trainers.samples import Sample, blank
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Tensor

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


def add_blank_media(call: Call) -> None:
    trainer = call.instance
    if trainer.accelerator.num_processes == 1 or not (trainer.is_deepspeed_enabled or uses_fsdp(call.get("model"))):
        return
    if not (collation := offline.collation_of(trainer.data_collator)):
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


FAULT = Fault(
    id="offline-imageless-rank",
    kind="crash",
    trigger="Running SFT, DPO or KTO under DeepSpeed or FSDP, with some rows that have no image.",
    effect="A rank whose micro-batch has no image leaves the others waiting, and the job hangs.",
    remedy="That rank runs the tower on a blank image, whose gradient is zero.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    errors=[ErrorPattern("op.preamble.length <= op.nbytes", inside=offline.IN_AN_OFFLINE_TRAINER)],
    stock_runs=(),
    trainers=offline.OFFLINE_NAMES,
    feature=SEVERAL_RANKS,
    requires=["offline-media", "accumulation-weights"],
    fixes=offline.at_offline(
        "compute_loss", prepare=add_blank_media, place=places.Loss.BLANK_MEDIA, needs=("model", "inputs")
    ),
)
