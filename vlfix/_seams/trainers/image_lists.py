"""The media route from TRL 1.21, whose batches carry each row's list of images, under the name `images`.

One method of the trainer encodes those for every call of the model. Tickets take the lists' place, and pass through it.
"""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Wrap
from vlfix._seams import places
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import names_used
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.chosen_rows import GivenRow, are_the_rollouts_rows, check_for_lost_media, samples_behind
from vlfix._seams.trainers.issuing import issue, should_issue_tickets
from vlfix._seams.trainers.rollout import Rollout, current_rollout
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.samples import Sample
from vlfix._seams.trainers.specs import WITH_IMAGE_LISTS, spec_of
from vlfix._seams.trainers.tool_images import note_the_turn, showing_the_turns_images


class _ImagesOf(list[object]):
    """A row's images, which still lead to its other media once the tool loop has chosen its rows."""

    def __init__(self, images: list[object] | None, sample: Sample) -> None:
        super().__init__(images or ())
        self.sample = sample


def _pass_the_tickets_on(call: Call) -> object:
    images, ids, rollout = call.get("images"), call.get("input_ids"), current_rollout(call.instance)
    if rollout and rollout.rows_in_an_override and isinstance(images, list) and ids is not None:
        samples = samples_behind(rollout.rows_in_an_override, ids, images)
        images = issue(rollout, samples) if any(sample.kinds for sample in samples) else None
    return {"pixel_values": images} if tickets.are_tickets(images) else DECLINED


def _call_the_tools(call: Call) -> object:
    if not (rollout := current_rollout(call.instance)):
        return call.run()
    if any(sample.has_other_media for sample in rollout.samples):
        rows = call.get("images") or [None] * len(rollout.samples)
        call.set("images", list(map(_ImagesOf, rows, rollout.samples)))
    rollout.is_calling_tools = True
    try:
        return call.run()
    finally:
        rollout.is_calling_tools = False


def _samples_that_need_tickets(call: Call) -> list[Sample]:
    trainer, rollout, rows = call.instance, current_rollout(call.instance), call.get("images")
    if not rollout or not rollout.samples or rollout.is_waiting or tickets.are_tickets(rows):
        return []
    has_a_tools_image = bool(getattr(trainer, "tools", None)) and note_the_turn(rollout, call)
    if not should_issue_tickets(rollout) or trainer.use_vllm:
        return []
    if rollout.rows_in_an_override:
        samples = samples_behind(rollout.rows_in_an_override, call.get("prompt_ids"), rows)
    elif are_the_rollouts_rows(rollout, call.get("prompt_ids")):
        samples = list(map(Sample.with_images, rollout.samples, rows)) if rows else rollout.samples
    elif rows and all(isinstance(row, _ImagesOf) for row in rows):
        samples = [row.sample for row in rows]
    elif rows and (rollout.is_calling_tools or not any(sample.has_other_media for sample in rollout.samples)):
        samples = showing_the_turns_images(rollout, call, has_a_tools_image)
    else:
        return []
    return samples if any(sample.kinds for sample in samples) else []


def _give_generate_tickets(call: Call) -> None:
    if (rollout := current_rollout(call.instance)) and (samples := _samples_that_need_tickets(call)):
        call.set("images", issue(rollout, samples))


def _sample_in_an_override(call: Call) -> object:
    """An override may read or edit its images, so they stay real until it hands them back to TRL."""
    spec, rollout = spec_of(call.instance), current_rollout(call.instance)
    if not rollout or not (samples := _samples_that_need_tickets(call)):
        return call.run()
    rows = call.get("images") or [None] * len(samples)
    has_trl_encode = spec.method("image inputs") in names_used(call.seam.owner, spec.method("sampling") or "")
    if has_trl_encode and any(sample.has_other_media for sample in samples):  # TRL's code skips that step for None
        rows = [[] if row is None and each.has_other_media else row for row, each in zip(rows, samples, strict=True)]
        call.set("images", rows)
    of_the_caller = rollout.rows_in_an_override
    rollout.rows_in_an_override = list(map(GivenRow, call.get("prompt_ids"), rows, samples))
    try:
        return call.run()
    finally:
        rollout.rows_in_an_override = of_the_caller


def adopt_the_images_for_the_loss(rollout: Rollout, sampled: Any) -> None:
    """Makes the samples hold the very images that TRL will score, so that other ones show as a subclass's."""
    found = sampled[-1] if form_of(rollout.trainer).scores_the_prompts_images(rollout.trainer) else None
    rows = found or list(map(images_of, rollout.rows))
    rollout.has_images_for_the_loss = any(rows)
    if len(rows) == len(rollout.samples):
        rollout.samples = list(map(Sample.with_images, rollout.samples, rows))


_ONLY_ON = {"trl": WITH_IMAGE_LISTS}
_AT_SAMPLING: dict[str, Any] = {
    "place": places.Sampling.TICKETS_FOR_IMAGE_LISTS,
    "needs": ("prompt_ids", "images"),
    "only_on": _ONLY_ON,
}
IN_PLACE_OF_IMAGE_LISTS = (
    AtTrainer("image inputs", replace=_pass_the_tickets_on),
    InOverrides("image inputs", replace=_pass_the_tickets_on, needs=("images",)),
    AtTrainer("tools", around=_call_the_tools, place=places.Tools.TICKETS, only_on=_ONLY_ON),
    AtTrainer("sampling", prepare=_give_generate_tickets, **_AT_SAMPLING),
    InOverrides("sampling", around=_sample_in_an_override, **_AT_SAMPLING),
    Wrap(GENERATE, prepare=check_for_lost_media, place=places.Generate.LOST_MEDIA, only_on=_ONLY_ON),
)
