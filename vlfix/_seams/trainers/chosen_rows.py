"""From TRL 1.21: finds the sample behind each row that a subclass's sampling method has chosen, moved or rebuilt.

TRL gives that method only ids and images, so nothing in a row leads to its video or its sound.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._engine.call import Call
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.issuing import should_issue_tickets, stub_of
from vlfix._seams.trainers.rollout import Rollout, rollout_by
from vlfix._seams.trainers.samples import Sample

_WITH_MEDIA_ALREADY_READ = ("inputs_embeds", "past_key_values", "encoder_outputs")


def _as_text(ids: Any) -> str:
    """One row's text is in another's if its ids are, whatever padding or tokens have been put round them."""
    return " " + "".join(f"{token} " for token in (ids.tolist() if hasattr(ids, "tolist") else ids))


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


def _are_in_place(given: Sequence[GivenRow], texts: Sequence[str]) -> bool:
    """Says whether all rows are there, and none has the ids of another in place of its own."""
    return len(texts) == len(given) and not any(
        row.text not in text and any(other.text in text for other in given)
        for row, text in zip(given, texts, strict=True)
    )


def samples_behind(given: Sequence[GivenRow], prompts: Any, rows: Sequence[Any] | None) -> list[Sample]:
    """Returns each row's sample, with the row's images. There is none if a row is unknown, or has more or fewer."""
    rows, texts = rows or [None] * len(prompts), list(map(_as_text, prompts))
    if len(rows) != len(prompts):
        return []
    are_in_place, samples = _are_in_place(given, texts), []
    for place, (ids, images) in enumerate(zip(prompts, rows, strict=True)):
        origin = (
            next((row for row in given if row.ids is ids or (images is not None and row.images is images)), None)
            or (given[place] if are_in_place else None)
            # Rows with other videos may have the same ids, so ids alone identify only a row without any.
            or next((row for row in given if not row.sample.has_other_media and row.text in texts[place]), None)
        )
        if origin is None or origin.image_count != len(images or ()):
            return []
        samples.append(origin.sample.with_images(images or ()))
    return samples


def _places_of_other_media(rollout: Rollout, prompts: Any) -> dict[int, list[int]]:
    """For each sample with a video or a sound: its own place, and those of the prompts that hold its ids."""
    if not (own_places := [place for place, sample in enumerate(rollout.samples) if sample.has_other_media]):
        return {}
    stubs, texts = [stub_of(rollout, sample) for sample in rollout.samples], list(map(_as_text, prompts))
    tokens = tickets.encoding_of(stubs).tokens
    own = {place: _as_text(tokens[stubs[place].sample]["input_ids"]) for place in own_places}
    found = {ids: [place for place, text in enumerate(texts) if ids in text] for ids in set(own.values())}
    return {place: found[ids] for place, ids in own.items()}


def are_the_rollouts_rows(rollout: Rollout, prompts: Any) -> bool:
    """Says whether these are all rows, with each video in its place. An override with `*args` is not seen itself."""
    if rollout.is_calling_tools or len(prompts) != len(rollout.samples):
        return False
    return all(own in found or not found for own, found in _places_of_other_media(rollout, prompts).items())


def check_for_lost_media(call: Call) -> None:
    """Stops a `generate` that has the ids of a row with a video or a sound, and not its pixels or features."""
    rollout, ids = rollout_by(call.instance), call.get("input_ids")
    if not rollout or rollout.is_sampled or rollout.is_waiting or not should_issue_tickets(rollout) or ids is None:
        return
    if tickets.are_tickets(call.get("pixel_values")) or any(call.get(n) is not None for n in _WITH_MEDIA_ALREADY_READ):
        return
    shown = [rollout.samples[own] for own, found in _places_of_other_media(rollout, ids).items() if found]
    for name, value in encoder_of(rollout.trainer).run(shown[:1]).items() if shown else ():
        if getattr(value, "ndim", 0) > 1 and value.is_floating_point() and call.get(name) is None:
            raise ValueError(
                f"vlfix: this trainer's own `_generate_single_turn` would sample a row without its `{name}`, which "
                "TRL does not carry there. Keep the names of TRL's parameters and each row's number of images, and "
                "pass on each row's own list: of `prompt_ids` to `super()`, or of `images` to `_get_image_inputs`."
            )
