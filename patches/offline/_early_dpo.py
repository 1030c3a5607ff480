"""Before TRL 0.29, DPO encodes each row once into the dataset, and keeps only the first entry of a few known inputs.

Here the dataset stays as it is. Each batch's rows are encoded as they come, and their media travel as tickets.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.offline import Collation, collation_of
from vlfix._seams.trainers.rows import Row
from vlfix.patches.offline import _examples
from vlfix.patches.offline._collating import ID, REFERENCE_COLUMNS

ARGUMENTS = ("max_length", "max_prompt_length", "max_completion_length", "truncation_mode", "tools")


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
    if tickets.are_tickets(pixels := call.get("inputs").get("pixel_values")):
        call.set("inputs", {**call.get("inputs"), "pixel_values": call.instance._prepare_input(pixels)})
