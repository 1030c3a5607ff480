"""Before TRL 0.29, DPO encodes each row once into the dataset, and keeps only the first entry of a few known inputs.

Where that would lose something, the dataset stays as it is. Each batch's rows are then encoded as they come, and their
media travel as tickets.
"""

import math
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.columns import is_filled, is_stored
from vlfix._seams.trainers.continuation import has_two_way_prefix
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.loader import Loader
from vlfix._seams.trainers.offline import Collation, collation_of
from vlfix._seams.trainers.rows import Row
from vlfix._seams.trainers.state import state_of
from vlfix.patches.offline import _examples
from vlfix.patches.offline._collating import ID, REFERENCE_COLUMNS
from vlfix.patches.offline._datasets import VIDEO_COLUMNS, has_inline_media

ARGUMENTS = ("max_length", "max_prompt_length", "max_completion_length", "truncation_mode", "tools")
ENCODED_COLUMNS = ("pixel_values", "pixel_attention_mask", "image_sizes", "token_type_ids")


def _tokenized(collation: Collation, row: Row, texts: Row, prompt: list[int]) -> dict[str, Any]:
    """Cuts and ends the ids as TRL's `process_row` does."""
    tokenizer, limits = collation.processor.tokenizer, collation.arguments
    kept = slice(-(limits["max_prompt_length"] or 0), None)
    _examples.check_the_cut(collation, row, prompt, kept, "max_prompt_length")
    example: dict[str, Any] = {"prompt_input_ids": prompt[kept]}
    for name in ("chosen", "rejected"):
        answer = [*tokenizer(texts[name], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        example[f"{name}_input_ids"] = answer = answer[: limits["max_completion_length"]]
        if limit := limits["max_length"]:
            whole = slice(-limit, None) if limits["truncation_mode"] == "keep_end" else slice(limit)
            _examples.check_the_cut(collation, row, prompt[kept] + answer, whole, "max_length")
    return example | {name: row[name] for name in REFERENCE_COLUMNS if name in row}


def _tokens_if_carried(trainer: Any, collation: Collation, row: Row, shapes: set[object]) -> int | None:
    """Returns the length of the row's prompt, if TRL's `process_row` keeps all that the processor makes of it."""
    processor = collation.processor
    made = processor(images=row["images"], text=row["prompt"], add_special_tokens=False, return_tensors="pt")
    names, ids = made.keys() - {"input_ids", "attention_mask"}, made["input_ids"][0]
    is_cut = len(_tokenized(collation, row, row, ids.tolist())["prompt_input_ids"]) < len(ids)
    if (is_cut and "token_type_ids" in names) or made["pixel_values"].element_size() < 4:
        return None
    shapes.add(made["pixel_values"].shape)
    can_be_padded = len(shapes) == 1 or not names.isdisjoint(("pixel_attention_mask", "image_sizes"))
    kept = trainer.process_row(row, processor, add_special_tokens=False)
    return len(ids) if can_be_padded and all(name in kept and len(made[name]) == 1 for name in names) else None


def _as_trl_renders_it(collation: Collation, row: dict[str, Any]) -> Row | None:
    """Returns the row with TRL's own texts, unless it has media that those would lose."""
    from trl.data_utils import maybe_apply_chat_template, maybe_extract_prompt

    processor, tools, images = collation.processor, collation.arguments["tools"], row.get("images")
    loader = Loader(processor.image_processor, takes_paths=False)
    has_more = has_inline_media(row) or any(is_filled(row.get(name), "video") for name in VIDEO_COLUMNS)
    if has_more or not images or loader.cell(images, "") is not images or loader.complaints:
        return None
    ours = _examples.rendered(collation, _examples.with_media_in_place(collation, row), tools)
    row = row | maybe_extract_prompt(row)
    row = row | maybe_apply_chat_template(row, processor, tools=tools)
    return row if row["prompt"] == ours["prompt"] else None


def _is_right_on_stock(trainer: Any, collation: Collation, dataset: Any) -> bool:
    if not is_stored(dataset) or not trainer.is_vision_model or has_two_way_prefix(collation.processor):
        return False
    limits = [collation.arguments[name] or math.inf for name in ("max_prompt_length", "max_length")]
    shapes, added_by = set[object](), dict[object, int]()
    for written in dataset:
        if (row := _as_trl_renders_it(collation, written)) is None:
            return False
        texts = [row[name] for name in ("prompt", "chosen", "rejected")]
        words, *answers = map(len, collation.processor.tokenizer(texts, add_special_tokens=False)["input_ids"])
        # Images of the same sizes are encoded alike, so only a new size, or a row that is cut, needs the processor.
        sizes = tuple(image.size for image in row["images"])
        length = words + added_by.get(sizes, 0)
        if sizes not in added_by or length > limits[0] or length + max(answers) >= limits[1]:
            if (found := _tokens_if_carried(trainer, collation, row, shapes)) is None:
                return False
            added_by[sizes] = found - words
    return True


def prepare_or_leave_the_rows(call: Call) -> object:
    trainer, processor, state = call.instance, call.get("processing_class"), state_of(call.instance)
    if not state.has_trls_collator or not hasattr(processor, "image_processor"):
        return call.run()
    collation = Collation(
        Encoder(processor), arguments={name: getattr(call.get("args"), name, None) for name in ARGUMENTS}
    )
    try:
        is_right = _is_right_on_stock(trainer, collation, call.get("dataset"))
    except Exception:  # it comes again with that row's batch, where the row is named
        is_right = False
    if is_right:
        return call.run()
    state.early_collation = collation
    return call.get("dataset")


def collate_with_tickets(call: Call) -> object:
    rows, collation = call.get("examples"), collation_of(call.instance)
    if collation is None or "prompt_input_ids" in rows[0]:
        return call.run()
    acted(ID)
    placed: list[Row] = [_examples.with_media_in_place(collation, row) for row in rows]
    texts = [_examples.rendered(collation, row, collation.arguments["tools"]) for row in placed]
    samples = _examples.samples_of(collation, placed, [each["prompt"] for each in texts])
    tokens = collation.encoder.encode(samples, with_text_rows=True).tokens
    prompts = [tokens[sample]["input_ids"].tolist() for sample in samples]
    call.set("examples", [_tokenized(collation, *each) for each in zip(rows, texts, prompts, strict=True)])
    batch = call.run()
    if any(sample.kinds for sample in samples):
        batch["pixel_values"] = tickets.tickets_for([tickets.Stub(collation.encoder, sample) for sample in samples])
    return batch


def cast_for_an_evaluation(call: Call) -> None:
    """A training step gives pixels DeepSpeed's dtype, and this trainer's evaluation does not."""
    if (pixels := call.get("inputs").get("pixel_values")) is not None:
        call.set("inputs", {**call.get("inputs"), "pixel_values": call.instance._prepare_input(pixels)})
