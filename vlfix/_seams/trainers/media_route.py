"""The media route: takes a batch's media past the trainer, where TRL's route would drop or misplace them.

TRL encodes a batch twice, keeps a fixed list of the tensors, and slices them by guessing their layout. Here it gets
only ids and `tickets`. A fault says when that is needed; every batch that stock gets right keeps its real pixels.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fix
from vlfix._seams import places
from vlfix._seams.models import token_id
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.batch_forms import IMAGE_LISTS, TENSORS, form_of
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.image_lists import IN_PLACE_OF_IMAGE_LISTS, adopt_the_images_for_the_loss
from vlfix._seams.trainers.issuing import ISSUE_TICKETS, issue, stub_of
from vlfix._seams.trainers.parts import bare_model, names_in_the_rollout
from vlfix._seams.trainers.pixels import MEDIA_KEYS
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.redeeming import REDEEM
from vlfix._seams.trainers.rollout import Rollout, current_rollout
from vlfix._seams.trainers.samples import KINDS, Sample
from vlfix._seams.trainers.scoring import media_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.trainers.tool_images import FOLLOW_TOOLS, without_the_tools_images


def _for_the_loss(rollout: Rollout, given: Any, ids: Any) -> Any:
    """Returns the rollout's tickets: those that the trainer got from its processor, if it asked for any."""
    trainer, is_given = rollout.trainer, tickets.are_tickets(given)
    if isinstance(given, list) and len(given) == len(rollout.samples):  # a subclass may score other images
        given = issue(rollout, [sample.with_images(row) for sample, row in zip(rollout.samples, given, strict=True)])
        is_given = True
    markers = {token_id(bare_model(trainer).config, kind) for kind in KINDS} - {None}
    if getattr(trainer, "rollout_func", None) is None or not markers:
        return given if is_given else issue(rollout, rollout.samples)
    # A `rollout_func` may leave a prompt's media out.
    samples = [stub.sample for stub in tickets.stubs_of(given)] if is_given else rollout.samples
    rows = zip(samples, ids.tolist(), strict=True)
    return issue(rollout, [Sample() if markers.isdisjoint(row) else sample for sample, row in rows])


def _needs_tickets(rollout: Rollout, inputs: Mapping[str, Any]) -> bool:
    """Says whether the loss needs tickets, which a wrong count of tiles may show only now."""
    # TRL counts tiles with the image processor's defaults, which the processor may have overridden.
    tiles, pixels = inputs.get("num_tiles"), inputs.get("pixel_values")
    if rollout.samples and tiles is not None and pixels is not None and sum(tiles) != len(pixels):
        acted("dropped-inputs", not rollout.takes_media_route)
        rollout.takes_media_route = True
    return rollout.takes_media_route


def _is_trls_own_pass(rollout: Rollout, call: Call) -> bool:
    """Says whether this is one of TRL's own scoring passes."""
    # A subclass may add a pass with no media or with pixels of its own, and means it to have those.
    has_every_row = len(call.get("input_ids")) == len(rollout.samples)
    return has_every_row and form_of(call.instance).has_the_rollouts_media(call, rollout)


def _prepare_scoring(call: Call) -> None:
    rollout, pixels = current_rollout(call.instance), media_of(call)
    if rollout and _is_trls_own_pass(rollout, call) and _needs_tickets(rollout, call.by_name()):
        form_of(call.instance).give_tickets(call, _for_the_loss(rollout, pixels, call.get("input_ids")))
    elif tickets.are_tickets(pixels):
        form_of(call.instance).give_tickets(call, pixels)


def _check_arrival(call: Call) -> object:
    if not tickets.are_tickets(pixels := media_of(call)):
        return call.run()
    stubs = [stub for stub in tickets.stubs_of(pixels) if stub.sample.kinds]
    before, result = [stub.times_redeemed for stub in stubs], call.run()
    if stubs and before == [stub.times_redeemed for stub in stubs]:
        raise ValueError(
            "vlfix: the loss calls a part of this model that takes no images, or a `forward` that another library "
            "has replaced. Call vlfix.apply() again after that library, or train with another TRL release."
        )
    return result


def _copy_beside_tensors(rollout: Rollout, sampled: object) -> object:
    for sample in rollout.samples:
        stub_of(rollout, sample)
    return without_the_tools_images(rollout, sampled)


def _copy_beside_image_lists(rollout: Rollout, sampled: object) -> object:
    adopt_the_images_for_the_loss(rollout, sampled)
    for sample in rollout.samples:
        stub_of(rollout, sample)
    return sampled


_COPY_THE_MEDIA = {TENSORS: _copy_beside_tensors, IMAGE_LISTS: _copy_beside_image_lists}


def _copy_before_the_rewards(call: Call) -> object:
    """Copies each row's media as soon as sampling is done."""
    # Stock has encoded the images by now, so what a reward does to them must not reach the loss.
    result = call.run()
    if not (rollout := current_rollout(call.instance)) or not rollout.takes_media_route:
        return result
    return _COPY_THE_MEDIA[form_of(call.instance)](rollout, result)


def _hand_over(call: Call) -> object:
    batch, trainer = call.run(), call.instance
    if (rollout := current_rollout(trainer)) and _needs_tickets(rollout, batch):
        pixels = _for_the_loss(rollout, batch.get(key := form_of(trainer).media_key), batch["prompt_ids"])
        batch = {name: value for name, value in batch.items() if name not in MEDIA_KEYS} | {key: pixels}
        if "num_images" in names_in_the_rollout(trainer):  # copies of TRL's scoring method cut the tickets by it
            batch["num_images"] = [1] * len(rollout.samples)
        for stub in rollout.stubs.values():  # the loss gets the rows in other chunks
            stub.encoding = None
        # For a batch that is rebuilt outside torch. An evaluation may come before the last step that trains on it.
        state_of(trainer).latest_stubs[trainer.model.training] = tickets.stubs_of(pixels)
    return batch


def _free_after_the_last_loss(call: Call, loss: Any) -> object:
    """Frees the encodings of the rows that have had their last loss."""
    # An encoding is several times the size of its images, and a batch may be kept for long.
    trainer, inputs = call.instance, call.get("inputs")
    if isinstance(inputs, Mapping) and tickets.are_tickets(inputs.get(key := form_of(trainer).media_key)):
        for stub in filter(None, tickets.intact_stubs(inputs[key])):
            stub.times_in_a_loss += 1
            if not trainer.model.training or stub.times_in_a_loss >= getattr(trainer, "num_iterations", 1):
                stub.encoding = None
    return loss


_OF_TRLS_ROUTE = ("pixel_values", "num_images", "num_patches", "image_rows", "pad_to_multiple_of", "tool_images")
"""The names in TRL's code that tell the faults what its own route carries."""
_FIXES = (
    *PLAN,
    *REDEEM,
    *ISSUE_TICKETS,
    *FOLLOW_TOOLS,
    *IN_PLACE_OF_IMAGE_LISTS,
    AtTrainer("planning", around=_copy_before_the_rewards, place=places.AtRollout.COPY_BEFORE_REWARDS),
    AtTrainer(
        "scoring",
        prepare=_prepare_scoring,
        around=_check_arrival,
        place=places.Scoring.TICKETS,
        needs=("pixel_values",),
    ),
    InOverrides("scoring", prepare=_prepare_scoring, place=places.Scoring.TICKETS, needs=("input_ids",)),
    AtTrainer("hidden states", around=_check_arrival, place=places.Scoring.TICKETS),
    AtTrainer("rollout", around=_hand_over, place=places.AtRollout.TICKETS_FOR_THE_LOSS, reads=_OF_TRLS_ROUTE),
    AtTrainer("loss", after=_free_after_the_last_loss, place=places.Loss.FREE_ENCODINGS),
)


def media_route(is_needed: Callable[[Rollout], bool], place: places.AtRollout) -> list[Fix]:
    """Returns the fixes that take a rollout by the media route when `is_needed` says so.

    That is asked before each rollout whose processor takes images. Where the answer depends on the images, it may say
    no, and set `Rollout.is_carried` or `needs_route_for_tools`.
    """

    @functools.wraps(is_needed)
    def decide(call: Call) -> object:
        if (rollout := current_rollout(call.instance)) and rollout.samples and not rollout.takes_media_route:
            rollout.takes_media_route = is_needed(rollout)
            acted(is_needed.__module__, bool(rollout.takes_media_route))
        return call.run()

    return [*_FIXES, AtTrainer("planning", around=decide, place=place)]
