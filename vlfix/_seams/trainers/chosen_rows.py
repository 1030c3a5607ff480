"""From TRL 1.21: finds the sample behind each row that a subclass's sampling method has chosen, moved or rebuilt.

TRL gives that method only ids and images, so nothing in a row leads to its video or its sound.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlfix._engine.call import Call
from vlfix._seams.models import token_id
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.issuing import should_issue_tickets, stub_of
from vlfix._seams.trainers.rollout import Rollout, rollout_by
from vlfix._seams.trainers.samples import Sample, showing

_WITH_MEDIA_ALREADY_READ = ("inputs_embeds", "past_key_values", "encoder_outputs")


def _as_list(ids: Any) -> list[int]:
    return list(ids.tolist() if hasattr(ids, "tolist") else ids)


def _as_text(ids: Any) -> str:
    """One row's text is in another's if its ids are, whatever padding or tokens have been put round them."""
    return " " + "".join(f"{token} " for token in _as_list(ids))


def _neighbours(ids: Any) -> Counter[tuple[int, int]]:
    """An edit inside a prompt changes only the few pairs that it touches."""
    return Counter(itertools.pairwise(_as_list(ids)))


@dataclass(eq=False)
class GivenRow:
    """A row as the override was given it."""

    ids: list[int]
    images: list[object] | None
    sample: Sample

    def __post_init__(self) -> None:
        self.image_count = len(self.images or ())  # the list may be edited in place

    @functools.cached_property
    def text(self) -> str:
        return _as_text(self.ids)

    @functools.cached_property
    def neighbours(self) -> Counter[tuple[int, int]]:
        return _neighbours(self.ids)


def _likeliest(own: GivenRow, given: Sequence[GivenRow], ids: Any) -> GivenRow:
    """Returns the row that these ids come from. Where they do not tell, that is `own`, whose place they have."""
    if _as_list(ids) == _as_list(own.ids):
        return own
    text, rows = _as_text(ids), [own, *given]
    if unbroken := next((row for row in rows if row.text in text), None):
        return unbroken
    # A prompt may be rewritten in its place. So another row must have more of it, and have lost no more to the edit.
    pairs = _neighbours(ids)
    as_whole = [row for row in rows if (row.neighbours - pairs).total() <= (own.neighbours - pairs).total()]
    nearest = max(as_whole, key=lambda row: (row.neighbours & pairs).total())
    return nearest if _has_other_media(own, nearest) else own  # images come with their row, wherever it is


def _has_other_media(*rows: GivenRow) -> bool:
    return any(row.sample.has_other_media for row in rows)


def samples_behind(given: Sequence[GivenRow], prompts: Any, rows: Sequence[Any] | None) -> list[Sample]:
    """Returns each row's sample, with the row's images. There is none if a row is unknown, or has more or fewer."""
    rows, samples = rows or [None] * len(prompts), []
    if len(rows) != len(prompts):
        return []
    are_in_place = len(prompts) == len(given) and all(
        _likeliest(row, given, ids) is row for row, ids in zip(given, prompts, strict=True)
    )
    for place, (ids, images) in enumerate(zip(prompts, rows, strict=True)):
        origin = (
            next((row for row in given if row.ids is ids or (images is not None and row.images is images)), None)
            or (given[place] if are_in_place else None)
            # Rows with other videos may have the same ids, so ids alone identify only a row without any.
            or next((row for row in given if not row.sample.has_other_media and row.text in _as_text(ids)), None)
        )
        if origin is None or origin.image_count != len(images or ()):
            return []
        samples.append(origin.sample.with_images(images or ()))
    return samples


def _rows_of(rollout: Rollout) -> list[GivenRow]:
    """Returns the rollout's rows, from the encoding that it has already made."""
    stubs = [stub_of(rollout, sample) for sample in rollout.samples]
    tokens = tickets.encoding_of(stubs).tokens
    if without_media := [stub.sample for stub in stubs if stub.sample not in tokens]:
        tokens = tokens | stubs[0].encoder.encode(without_media, with_text_rows=True).tokens
    return [
        GivenRow(tokens[stub.sample]["input_ids"].tolist(), None, sample)
        for stub, sample in zip(stubs, rollout.samples, strict=True)
    ]


def are_the_rollouts_rows(rollout: Rollout, prompts: Any) -> bool:
    """Says whether these are all rows, with each video in its place. An override with `*args` is not seen itself."""
    if rollout.is_calling_tools or len(prompts) != len(rollout.samples):
        return False
    if not any(sample.has_other_media for sample in rollout.samples):
        return True
    given = _rows_of(rollout)
    origins = ((row, _likeliest(row, given, ids)) for row, ids in zip(given, prompts, strict=True))
    return all(origin is row or not _has_other_media(row, origin) for row, origin in origins)


def _has_a_place_for(kind: str, rows: Sequence[GivenRow], call: Call) -> bool:
    """Says whether `generate` has the placeholder of this kind of medium, or the whole prompt of one of these rows."""
    ids, config = call.get("input_ids"), call.instance.config
    placeholder = token_id(config, kind)
    if placeholder not in rows[0].ids:  # InternVL and SmolVLM mark a video's frames as images
        placeholder = token_id(config, "image") if kind == "video" and call.get("pixel_values") is None else None
    if placeholder in rows[0].ids and (ids == placeholder).any():
        return True
    return any(row.text in text for text in map(_as_text, ids) for row in rows)


def check_for_lost_media(call: Call) -> None:
    """Stops a `generate` that has the ids of a row with a video or a sound, and not its pixels or features."""
    rollout = rollout_by(call.instance)
    if not rollout or rollout.is_sampled or rollout.is_waiting or not should_issue_tickets(rollout):
        return
    if call.get("input_ids") is None or not any(sample.has_other_media for sample in rollout.samples):
        return
    if tickets.are_tickets(call.get("pixel_values")) or any(call.get(n) is not None for n in _WITH_MEDIA_ALREADY_READ):
        return
    given = _rows_of(rollout)
    for kind in ("video", "audio"):
        rows = [row for row in given if kind in row.sample.kinds]
        if rows and _has_a_place_for(kind, rows, call):
            _check_for_the_inputs(rollout, rows[0].sample, kind, call)


def _check_for_the_inputs(rollout: Rollout, sample: Sample, kind: str, call: Call) -> None:
    alone = replace(showing(sample.media(kind)[:1]), options=sample.options)
    for name, value in encoder_of(rollout.trainer).run([alone]).items():
        if getattr(value, "ndim", 0) > 1 and value.is_floating_point() and call.get(name) is None:
            raise ValueError(
                f"vlfix: this trainer's own `_generate_single_turn` would sample a row without its `{name}`, which "
                "TRL does not carry there. Keep the names of TRL's parameters and each row's number of images, and "
                "pass on each row's own list: of `prompt_ids` to `super()`, or of `images` to `_get_image_inputs`."
            )
