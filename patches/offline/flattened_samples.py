"""With `packing` or `padding_free`, SFT's collator joins a batch's samples into one row, and loses where each starts.

Only flash attention gets their positions, and even there each sample's first token is a label, predicted from the
sample before. Those labels are now masked. Any other attention gets one padded row for each sample, which is right in
every model and on every release.
"""

import functools
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.trainers.rows import Row
from vlfix._seams.trainers.specs import SFT
from vlfix._seams.upstream import Module, Tensor, Trainer

_Batch = dict[str, Tensor]


def _lengths_in(example: Row) -> list[int]:
    """Returns the length of each sample in one row of the dataset. TRL 0.19 stores positions in place of lengths."""
    if "seq_lengths" in example:
        return list(example["seq_lengths"])
    starts = [place for place, position in enumerate(example.get("position_ids", [0])) if position == 0]
    return [end - start for start, end in zip(starts, [*starts[1:], len(example["input_ids"])], strict=True)]


def _as_padded_rows(batch: _Batch, lengths: list[int], pad_id: int) -> _Batch:
    from torch.nn.utils.rnn import pad_sequence

    def rows(values: Tensor, filler: int) -> Tensor:
        return pad_sequence(list(values[0, : sum(lengths)].split(lengths)), batch_first=True, padding_value=filler)

    acted(__name__)
    batch["attention_mask"] = batch["input_ids"].new_ones(batch["input_ids"].shape)
    fillers = {"input_ids": pad_id, "attention_mask": 0, "labels": -100}
    return {name: rows(batch[name], filler) for name, filler in fillers.items()}


def _for_flash_attention(batch: _Batch) -> _Batch:
    is_a_first_label = (batch["position_ids"] == 0) & (batch["labels"] != -100)
    has_padding = "attention_mask" in batch and not batch["attention_mask"].all()
    if not is_a_first_label[:, 1:].any() and not has_padding:
        return batch
    acted(__name__)
    batch.pop("attention_mask", None)  # given a mask with padding, flash attention does not read the positions
    return batch | {"labels": batch["labels"].masked_fill(is_a_first_label, -100)}


def _collate_apart(collator: Any, has_flash_attention: bool, examples: list[Row]) -> _Batch:
    batch: _Batch = type(collator).torch_call(collator, examples)
    lengths = [length for example in examples for length in _lengths_in(example)]
    if not collator.padding_free or len(lengths) == 1:
        return batch
    if has_flash_attention and "position_ids" in batch:
        return _for_flash_attention(batch)
    return _as_padded_rows(batch, lengths, collator.pad_token_id)


def _has_trls_flattening_collator(trainer: Trainer) -> bool:
    collator = trainer.data_collator
    return type(collator).__module__ == SFT.module and getattr(collator, "padding_free", False)


def _mend_the_collator(trainer: Trainer) -> None:
    """The fix is kept on the collator, so that it reaches a spawned worker and no collator that a user calls."""
    if _has_trls_flattening_collator(trainer) and getattr(trainer, "padding_free", False):
        collator, config = trainer.data_collator, trainer.accelerator.unwrap_model(trainer.model).config
        has_flash_attention = "flash" in str(config._attn_implementation)
        vars(collator).setdefault("torch_call", functools.partial(_collate_apart, collator, has_flash_attention))


def keep_the_samples_apart(call: Call, result: None) -> None:
    _mend_the_collator(call.instance)


def catch_up(_: Module, trainer: Trainer | None) -> None:
    if trainer is not None:
        _mend_the_collator(trainer)


FAULT = Fault(
    id="flattened-samples",
    kind="wrong",
    trigger="Running SFT with packing=True or padding_free=True.",
    setting="SFT with packing or padding_free",
    effect="A sample's first token is trained from the one before, and without flash attention they read each other.",
    remedy="Flash attention gets no such label, and any other attention gets a padded row for each sample.",
    affects={"trl": ">=0.19,<0.23.1"},
    stock_runs=(),
    evidence=lambda trainer, _: _has_trls_flattening_collator(trainer),
    catch_up=catch_up,
    fixes=[Wrap(f"{SFT.module}:{SFT.name}.__init__", after=keep_the_samples_apart, place=places.Constructor.PACKS)],
)
