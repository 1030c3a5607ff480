"""Turns a collator's rows into samples, and into the text that TRL goes on from."""

import itertools
import json
from typing import Any

from vlfix._seams.models import token_id
from vlfix._seams.trainers import row_forms
from vlfix._seams.trainers.columns import inline_media
from vlfix._seams.trainers.offline import Collation, conversations_in, opening_column
from vlfix._seams.trainers.row_names import name_of
from vlfix._seams.trainers.rows import CONVERSATIONS, Row, images_of, in_parts
from vlfix._seams.trainers.samples import KINDS, Sample, parts_of, sample_of, source_of

_AS_IT_IS = "{{ messages[0]['rendered'] }}"
"""A chat template for text that has been through the real one."""


def _name(collation: Collation, row: Row) -> str:
    return name_of(row, opening_column(row), collation.datasets)


def videos_of(row: Row, columns: Any) -> list[object]:
    has_turns = opening_column(row) in conversations_in(row)
    return next(filter(None, (row_forms.videos_in(row, column) for column in columns if has_turns)), [])


def _with_a_prompt(row: Row) -> Row:
    """Takes DPO's prompt from the turns that both answers start with."""
    if "prompt" in row or not {"chosen", "rejected"} <= conversations_in(row).keys():
        return row

    def outline(turn: dict[str, Any]) -> object:
        return turn["role"], [(part.get("type"), part.get("text")) for part in parts_of(in_parts([turn]))]

    pairs = zip(row["chosen"][:-1], row["rejected"][:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: outline(pair[0]) == outline(pair[1]), pairs)))
    return {**row, "prompt": row["chosen"][:shared]} | {name: row[name][shared:] for name in ("chosen", "rejected")}


def with_media_in_place(collation: Collation, written: Row) -> dict[str, Any]:
    """Returns a row whose conversations are in parts, and whose first one holds all its media."""
    row = dict(_with_a_prompt(written))
    column, conversations = opening_column(row), conversations_in(row)
    if column not in conversations:
        return row
    turns = row_forms.with_plain_parts(conversations.pop(column))
    if any(map(inline_media, conversations.values())):
        raise ValueError(
            f"vlfix: {_name(collation, written)} has media in an answer, which TRL encodes as plain text. Move them "
            "to the prompt, or give SFT the whole conversation as `messages`."
        )
    if videos := videos_of(row, collation.video_columns):
        turns = row_forms.with_videos(turns, videos)
    images, slots = images_of(row), row_forms.slots_in(turns, "image")
    is_spelled = not slots and str(getattr(collation.processor, "image_token", None)) in str(row_forms.texts_of(turns))
    if is_spelled and not inline_media(turns):  # the column's images go where the text has their placeholders
        return row | {name: in_parts(each) for name, each in (conversations | {column: turns}).items()}
    filled = sample_of(turns, images).with_images(images).prompt  # where a part has a source too, the column wins
    if len(Sample(filled).media("image")) < len(images) or any(row_forms.slots_in(filled, kind) for kind in KINDS):
        raise ValueError(
            f"vlfix: {_name(collation, written)} has other numbers of media than of places for them. Give each image "
            'or video one part such as {"type": "image"}.'
        )
    answers = {name: in_parts(row_forms.with_plain_parts(turns)) for name, turns in conversations.items()}
    return row | answers | {column: filled, "image": None, "images": []}


def rendered(collation: Collation, row: Row, tools: Any = None) -> dict[str, Any]:
    """Returns the row with TRL's own text in place of each conversation. That of `messages` is named `text`."""
    from trl.data_utils import apply_chat_template

    if not conversations_in(row):
        return dict(row)
    tools = row.get("tools") or tools
    example = {name: row[name] for name in (*CONVERSATIONS, "label", "chat_template_kwargs") if name in row}
    texts = apply_chat_template(example, collation.processor, json.loads(tools) if isinstance(tools, str) else tools)
    return {name: cell for name, cell in row.items() if name != "messages"} | texts


def samples_of(collation: Collation, rows: list[Row], texts: list[str]) -> list[Sample]:
    """Pairs each text with its row's media. DPO has two texts for a row."""
    placed = [sample_of(row.get(opening_column(row)), images_of(row)) for row in rows]
    media = [[part for kind in KINDS for part in sample.media(kind)] for sample in placed]
    plain: dict[str, Any] = {"add_special_tokens": False}
    if all(sample.kinds <= {"image"} for sample in placed):
        images = [images_of(row) or list(map(source_of, parts)) for row, parts in zip(rows, media, strict=True)]
        return [Sample(text, each, plain) for text, each in zip(texts, itertools.cycle(images))]
    # Only `apply_chat_template` loads a video with its frame rate.
    options = {"chat_template": _AS_IT_IS} | collation.encoder.for_the_processor(plain)
    return [
        Sample([{"role": "user", "content": parts, "rendered": text}], options=options)
        for text, parts in zip(texts, itertools.cycle(media))
    ]


def marked_sample(collation: Collation, row: Row) -> Sample:
    """Returns a whole conversation, with the options that have the processor mark the assistant's tokens."""
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"chat_template": collation.marking_template, "return_assistant_tokens_mask": True}
    options |= (row.get("chat_template_kwargs") or {}) | ({"tools": tools} if tools else {})
    return Sample(row["messages"], options=options | collation.encoder.for_the_processor({"add_special_tokens": False}))


def _markers(collation: Collation) -> set[int | None]:
    processor = collation.processor
    spelled = [str(token) for kind in KINDS if (token := getattr(processor, f"{kind}_token", None))]
    ids = {token_id(owner, kind) for owner in (collation.config, processor) for kind in KINDS}
    return (ids | set(processor.tokenizer.convert_tokens_to_ids(spelled))) - {processor.tokenizer.unk_token_id}


def check_the_cut(collation: Collation, row: Row, ids: list[int], kept: slice, setting: str) -> None:
    first, end, _ = kept.indices(len(ids))
    if (lost := ids[:first] + ids[end:]) and not _markers(collation).isdisjoint(lost):
        raise ValueError(
            f"vlfix: {setting}={end - first} would cut into the media of {_name(collation, row)}, which takes "
            f"{len(ids)} tokens. Set {setting}=None, or use smaller images."
        )
