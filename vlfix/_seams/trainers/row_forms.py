"""Turns a row, as datasets store it and people write it, into the form that TRL and the chat template take.

Each function returns its very argument wherever stock takes that rightly.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vlfix._seams.trainers.columns import first_medium, is_filled, kind_by_name
from vlfix._seams.trainers.rows import Row, in_parts
from vlfix._seams.trainers.samples import (
    IMAGE_SOURCES,
    KINDS,
    SOURCES,
    Sample,
    kind_of,
    parts_of,
    source_of,
    with_empty_slots,
)

Turns = list[dict[str, Any]]
Render = Callable[[Turns], str | None]
"""Gives the chat template's text, or None where that raises."""
_SOURCES = {*IMAGE_SOURCES, *KINDS}


def texts_of(turns: Turns) -> list[str]:
    return [part["text"] for part in parts_of(in_parts(turns)) if isinstance(part.get("text"), str)]


def slots_in(turns: Turns, kind: str) -> list[dict[str, Any]]:
    """Returns the parts that only mark where a medium goes."""
    marked = [part for part in parts_of(turns) if part.get("type") == kind]
    return [part for part in marked if all(part.get(key) is None for key in _SOURCES)]


def each_part(turns: Turns, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turns:
    def changed(parts: list[Any]) -> list[Any]:
        return [change(part) if isinstance(part, dict) else part for part in parts]

    return [t | {"content": changed(t["content"])} if isinstance(t.get("content"), list) else t for t in turns]


def _without_nones(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None or key == "content"}


def without_arrows_keys(turns: Turns, render: Render) -> Turns:
    """Arrow gives each part every key that any part has, and templates choose a part by its keys."""
    if not any(value is None for fields in (*turns, *parts_of(turns)) for value in fields.values()):
        return turns
    media = [part for part in parts_of(turns) if part.get("type") in KINDS]
    hides_a_source = any(part.get(key, "") is None for part in media for key in _SOURCES)
    cleaned = each_part(list(map(_without_nones, turns)), _without_nones)
    return cleaned if hides_a_source or render(cleaned) not in (None, render(turns)) else turns


def with_plain_parts(turns: Turns) -> Turns:
    """Puts each medium under the key of its kind, as in `{"type": "image", "image": ...}`.

    transformers also takes an image's `url`, `path` or `base64`, and people write OpenAI's parts. TRL takes the former
    for empty slots, and the latter for no media at all.
    """

    def plain(part: dict[str, Any]) -> dict[str, Any]:
        kind, source = kind_of(part), source_of(part)
        if part.get("type") == "input_text":
            return part | {"type": "text"}
        if isinstance(source, Mapping) and {"data", "format"} <= source.keys():
            source = f"data:{kind}/{source['format']};base64,{source['data']}"
        if not kind or source is None or (part["type"] == kind and (kind != "image" or "image" in part)):
            return part
        return {key: value for key, value in part.items() if key not in SOURCES} | {"type": kind, kind: source}

    return each_part(turns, plain) if any(plain(part) is not part for part in parts_of(turns)) else turns


def opened_with(turns: Turns, media: Sequence[dict[str, Any]]) -> Turns:
    turns = in_parts(turns)
    first = next((place for place, turn in enumerate(turns) if turn["role"] == "user"), None)
    return [turn | {"content": [*media, *turn["content"]]} if at == first else turn for at, turn in enumerate(turns)]


def with_a_slot_for_each_image(turns: Turns, images: int, marker: str) -> Turns:
    """TRL adds the slots to the first user turn that is a string, whether or not another turn has them."""
    if not images or (marker and any(marker in text for text in texts_of(turns))):
        return turns
    if len(inline := Sample(turns).media("image")) == images and any(source_of(part) is not None for part in inline):
        return with_empty_slots(
            turns
        )  # the column's images win over the parts' own, as they did on TRL's first releases
    has_a_string = any(turn["role"] == "user" and isinstance(turn.get("content"), str) for turn in turns)
    if len(slots_in(turns, "image")) == images:
        return in_parts(turns) if has_a_string else turns
    has_images = any(part.get("type") == "image" for part in parts_of(turns))
    return turns if has_a_string or has_images else opened_with(turns, [{"type": "image"}] * images)


def videos_in(row: Row, column: str) -> list[object]:
    """A cell holds one video or a list of them, and a video may be a list of frames."""
    cell: Any = row.get(column)
    if not is_filled(cell, "video"):
        return []
    first = cell[0] if isinstance(cell, list) else None
    if first is None or (isinstance(first, list) and column == "video"):
        return [cell]
    kind = None if isinstance(first, list) else (first_medium(first) or [kind_by_name(first)])[0]
    return [cell] if kind == "image" or getattr(first, "ndim", 0) == 3 else cell


def with_videos(turns: Turns, videos: Sequence[object]) -> Turns:
    """Fills the slots. Without any, the column's videos replace as many of the parts' own, or else open the prompt."""
    left, parts = list(videos), slots_in(turns, "video") or Sample(turns).media("video")
    if len(parts) != len(videos):
        return (
            turns if slots_in(turns, "video") else opened_with(turns, [{"type": "video", "video": v} for v in videos])
        )

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        return {key: part[key] for key in part if key not in SOURCES} | {"type": "video", "video": left.pop(0)}

    return each_part(turns, lambda part: filled(part) if any(part is slot for slot in parts) else part)


def with_no_words_lost(turns: Turns, render: Render) -> Turns:
    """A template that expects lists of parts goes through a string letter by letter, and writes nothing of it."""
    strings = [text for turn in turns if isinstance(turn.get("content"), str) and (text := turn["content"].strip())]
    written = (render(turns) or "") if strings else ""
    if all(text in written for text in strings):
        return turns
    in_lists = render(in_parts(turns)) or ""
    return in_parts(turns) if any(text in in_lists and text not in written for text in strings) else turns
