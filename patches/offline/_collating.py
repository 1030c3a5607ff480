"""Runs TRL's vision collator on ids alone, and then adds the media and the per-token inputs for the ids that it made.

TRL keeps its own masks, labels and padding that way, on every release. The processor still gets the call that TRL would
have made, wherever that can carry the batch.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._seams.models import is_built_in, names_used
from vlfix._seams.trainers.continuation import along_the_batch, has_two_way_prefix
from vlfix._seams.trainers.offline import Collation, collation_of
from vlfix._seams.trainers.rows import Row, images_of
from vlfix._seams.trainers.samples import Sample
from vlfix._seams.upstream import Tensor
from vlfix.patches.offline import _examples
from vlfix.patches.offline._datasets import has_inline_media

ID = "offline-media"
REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
_UNCUT = {"truncation": False, "max_length": None}
_TYPES = ("token_type_ids", "mm_token_type_ids")
_KL = "KL_"
"""KTO scores each prompt a second time, with another row's answer."""


def _padded(rows: list[Tensor], filler: int, options: Mapping[str, Any]) -> Tensor:
    import torch

    multiple = options.get("pad_to_multiple_of") or 1
    width, is_left = -(-max(map(len, rows)) // multiple) * multiple, options.get("padding_side") == "left"
    sides = [(width - len(row), 0) if is_left else (0, width - len(row)) for row in rows]
    return torch.stack(
        [torch.nn.functional.pad(row, side, value=filler) for row, side in zip(rows, sides, strict=True)]
    )


def _has_holes(output: Mapping[str, Tensor]) -> bool:
    """BLIP-2's processor pads between the image and the text, and stock's bits depend on that."""
    return bool((output["attention_mask"].diff().abs().sum(1) > 1).any())


class _ProcessorStandIn:
    """Takes the place of the collator's processor for one batch."""

    def __init__(self, collation: Collation, written: list[Row], placed: list[Row] | None) -> None:
        self._collation, self._real, self._written, self._placed = collation, collation.processor, written, placed
        self._media: dict[str, Any] = {}
        self._tokens: list[dict[str, Tensor]] = []
        self._fillers = {"input_ids": self._real.tokenizer.pad_token_id, "attention_mask": 0, "completion_mask": 0}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def apply_chat_template(self, conversations: Any, *args: Any, **options: Any) -> Any:
        if not options.get("tokenize"):
            return self._real.apply_chat_template(conversations, *args, **options)
        sizes = options.get("processor_kwargs", options)
        uncut = options | ({"processor_kwargs": sizes | _UNCUT} if "processor_kwargs" in options else _UNCUT)
        samples = [Sample(turns, options=uncut) for turns in conversations]
        return self._encode(samples, lambda: self._real.apply_chat_template(conversations, **uncut), sizes)

    def __call__(self, text: list[str], **options: Any) -> Any:
        if "images" not in options:  # these are answers. Some processors refuse them, or put a BOS before them
            return (self._real.tokenizer if is_built_in(type(self._real)) else self._real)(text=text, **options)
        if self._placed and self._collation.marking_template:
            return self._encode([_examples.marked_sample(self._collation, row) for row in self._placed], None, options)
        if self._placed:
            return self._encode(_examples.samples_of(self._collation, self._placed, text), None, options)
        images = options["images"] or [()] * len(text)
        samples = [Sample(*pair, {"add_special_tokens": False}) for pair in zip(text, images, strict=True)]
        uncut = options | _UNCUT if "truncation" in options else options
        return self._encode(samples, lambda: self._real(text=text, **uncut), options)

    def _encode(self, samples: list[Sample], stock: Callable[[], Any] | None, options: Mapping[str, Any]) -> Any:
        import torch
        from transformers import BatchFeature

        whole = stock() if stock and len({sample.kinds for sample in samples}) == 1 else None
        limit = options.get("max_length")
        # Without a completion to add, TRL hands the processor's output on as it is.
        if whole is not None and "truncation" in options and whole["input_ids"].shape[1] <= (limit or float("inf")):
            return whole
        acted(ID, whole is None, earns_credit=stock is None)  # some processors do carry rows of unlike kinds
        encoded = self._collation.encoder.encode(samples, with_text_rows=True, whole=whole)
        self._media, self._tokens = encoded.media, [encoded.tokens[sample] for sample in samples]
        if limit:
            self._cut(slice(-limit, None) if self._real.tokenizer.truncation_side == "left" else slice(limit))
        ids = [tokens["input_ids"] for tokens in self._tokens]
        fields = {"input_ids": _padded(ids, self._real.tokenizer.pad_token_id, options)}
        fields["attention_mask"] = _padded(list(map(torch.ones_like, ids)), 0, options)
        if whole is not None and not limit and self._tokens[0].keys() == {"input_ids"} and _has_holes(whole):
            fields = {name: whole[name] for name in fields}
        if "assistant_masks" in self._tokens[0]:
            fields["assistant_masks"] = _padded([tokens.pop("assistant_masks") for tokens in self._tokens], 0, options)
        return BatchFeature(fields)

    def _cut(self, kept: slice) -> None:
        for place, tokens in enumerate(self._tokens):
            row = self._written[place % len(self._written)]
            _examples.check_the_cut(self._collation, row, tokens["input_ids"].tolist(), kept, "max_length")
            self._tokens[place] = {name: value[kept] for name, value in tokens.items()}

    def _to_one_width(self, batch: Any) -> None:
        """KTO has a second name only for the token types. Any other per-token input must fit both of its passes."""
        width = {"pad_to_multiple_of": max(batch[prefix + "input_ids"].shape[1] for prefix in ("", _KL))}
        for name, filler in self._fillers.items():
            batch.update({key: _padded(list(batch[key]), filler, width) for key in (name, _KL + name)})

    def cut_whole_rows(self, batch: Any, limit: int, mode: str) -> None:
        """Cuts DPO's batch as its trainer would, so that the other per-token inputs are made for what is left."""
        rows = [ids[mask.bool()] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        if not self._tokens or max(map(len, rows)) <= limit:
            return
        kept = slice(-limit, None) if mode == "keep_end" else slice(limit)
        for place, ids in enumerate(rows):
            row, first = self._written[place % len(self._written)], kept.indices(len(ids))[0]
            _examples.check_the_cut(self._collation, row, ids.tolist(), kept, "max_length")
            self._tokens[place] = {name: value[first:][:limit] for name, value in self._tokens[place].items()}
        real = batch["attention_mask"].bool()
        for name, filler in self._fillers.items():
            batch[name] = _padded(
                [row_values[mask][kept] for row_values, mask in zip(batch[name], real, strict=True)], filler, {}
            )

    def complete(self, batch: Any, max_length: int | None) -> None:
        """Adds to TRL's batch all that was kept from it."""
        if not self._tokens:
            return
        self._cut(slice(max_length))
        names = {name for tokens in self._tokens for name in tokens}
        has_others = bool(names - {"input_ids", *_TYPES})
        acted(ID, has_others)
        if has_others and _KL + "input_ids" in batch:
            self._to_one_width(batch)
        rows = [tokens if names - tokens.keys() <= set(_TYPES) else None for tokens in self._tokens]
        for prefix in [prefix for prefix in ("", _KL) if prefix + "input_ids" in batch]:
            ids, mask = batch[prefix + "input_ids"], batch[prefix + "attention_mask"]
            fields = along_the_batch(rows, ids, mask, self._real, self._collation.config)
            batch.update({prefix + name: value for name, value in fields.items() if not prefix or name in _TYPES})
        batch.update(self._media)


def _with_an_images_column(rows: list[Any], reads_image: bool) -> list[Any]:
    """Returns the very rows wherever TRL reads their images rightly."""

    def is_read(row: Row) -> bool:
        if reads_image and "image" in row:
            return row["image"] is not None and not isinstance(row["image"], list)
        return isinstance(row.get("images"), list)

    def images(row: Row) -> list[object]:
        return images_of({"image": row["image"]} if reads_image and row.get("image") is not None else row)

    if all(map(is_read, rows)):
        return rows
    acted(ID)
    return [{name: cell for name, cell in row.items() if name != "image"} | {"images": images(row)} for row in rows]


def _for_trl(collator: Any, collation: Collation, row: Row) -> dict[str, Any]:
    if getattr(collator, "assistant_only_loss", False):  # only the chat template can mark the assistant's tokens
        example = dict(row)
    else:
        example = _examples.rendered(collation, row)
        example |= {collator.dataset_text_field: example.pop("text")} if "messages" in row else {}
    return {name: cell for name, cell in example.items() if name != "image"} | {"images": images_of(row)}


def _in_the_models_precision(batch: Any, collation: Collation) -> None:
    """Llama 4's processor gives bf16 pixels, whatever the model's dtype."""
    import torch

    pixels = batch.get("pixel_values")
    if torch.is_tensor(pixels) and pixels.dtype == torch.bfloat16 and collation.dtype:
        batch["pixel_values"] = pixels.to(collation.dtype)


def _check_for_a_suffix(batch: Any, collation: Collation) -> None:
    types = batch.get("token_type_ids")
    if "labels" in batch and has_two_way_prefix(collation.processor) and (types is None or not types.any()):
        raise ValueError(
            f"vlfix: {type(collation.processor).__name__} takes all of this text for a prompt, whose tokens attend "
            "both ways, so each would see the token that it is to predict. Use `prompt` and `completion` columns."
        )


def collate_with_all_media(call: Call) -> object:
    import torch

    collator, written = call.instance, call.get("examples")
    if not (collation := collation_of(collator)):
        return call.run()
    reads_image = any(
        "image" in names_used(call.seam.owner, name)
        for name in vars(call.seam.owner)
        if "call" in name or "collate" in name
    )
    rows, placed = _with_an_images_column(written, reads_image), None
    written = list(map(dict, written))  # TRL edits its rows
    has_no_prompt = "chosen" in rows[0] and "prompt" not in rows[0]
    has_more = any(has_inline_media(row) or _examples.videos_of(row, collation.video_columns) for row in rows)
    if collation.is_rerouted or has_no_prompt or has_more or collation.marking_template:
        placed = [_examples.with_media_in_place(collation, row) for row in rows]
        rows = [_for_trl(collator, collation, row) for row in placed]
    call.args[0] = copy.copy(collator)
    call.args[0].processor = processor = _ProcessorStandIn(collation, written, list[Row](placed) if placed else None)
    call.set("examples", rows)
    batch = call.run()
    if collation.late_cut:
        processor.cut_whole_rows(batch, *collation.late_cut)
    if collation.marking_template:
        batch["labels"][batch.pop("assistant_masks") == 0] = -100
    processor.complete(batch, getattr(collator, "max_length", None))
    _check_for_a_suffix(batch, collation)
    _in_the_models_precision(batch, collation)
    batch.update({name: torch.tensor([row[name] for row in written]) for name in REFERENCE_COLUMNS if name in rows[0]})
    return batch
