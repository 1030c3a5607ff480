"""A rank with no image skips the vision tower, while the other ranks wait for it there. Videos go the same way.

ZeRO-3 and FSDP gather the tower's weights together, and ZeRO-2 reduces its gradients together, so the job hangs. The
ranks now tell each other which kinds of media a call has. One that lacks a kind adds a row with a blank image or video,
and drops that row's results. Its gradient is exactly zero.
"""

from contextlib import nullcontext
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.balancing import outside_the_balancing_loss
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import beneath_peft, token_id, trains_its_tower
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.image_log import JOIN_THE_IMAGE_LOG
from vlfix._seams.trainers.parts import bare_model, sees_images
from vlfix._seams.trainers.ranks import from_all_ranks, is_in_lockstep
from vlfix._seams.trainers.redeeming import REDEEM
from vlfix._seams.trainers.rollout import rollout_by
from vlfix._seams.trainers.samples import KINDS, Sample, blank
from vlfix._seams.trainers.scoring import at_scoring, has_no_image, media_of, score_in_chunks
from vlfix._seams.trainers.specs import BATCHED, SEVERAL_RANKS
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.upstream import Trainer

_MEDIA_PARAMETERS = ("pixel_values", "num_images", "images", "image_inputs")


def _has_unlike_rows(trainer: Trainer) -> bool:
    """Says whether some rows have had a kind of media, on any rank, that others have lacked."""
    return trainer.accelerator.num_processes > 1 and sees_images(trainer) and len(state_of(trainer).kinds_of_rows) > 1


def _may_wait_in_the_tower(trainer: Trainer) -> bool:
    import torch

    if not _has_unlike_rows(trainer):
        return False
    is_reduced = trainer.is_deepspeed_enabled and torch.is_grad_enabled()
    return is_in_lockstep(trainer) or (is_reduced and trains_its_tower(beneath_peft(bare_model(trainer))))


def _leaves_its_images_out(call: Call, trainer: Trainer) -> bool:
    """Says whether the caller means this pass to have no images."""
    # A perception-aware loss scores rows with placeholders and no pixels. A blank image would fill those.
    markers = {token_id(bare_model(trainer).config, kind) for kind in KINDS} - {None}
    if markers.isdisjoint(call.get("input_ids").unique().tolist()):
        return False
    if is_in_lockstep(trainer):
        raise ValueError(
            "vlfix: this pass scores rows without their images, while a rank with text-only rows runs the vision "
            "tower. With sharded weights, that rank would hang. Leave `pixel_values` and `num_images`, or `images`, "
            "out of that call, rather than passing None."
        )
    return True


@once_per_trainer
def _blank_row(trainer: Trainer, kind: str) -> tuple[tickets.Stub, list[int]]:
    encoder = encoder_of(trainer)
    sample = encoder.showing(blank(kind))
    stub = tickets.Stub(encoder, sample)
    stub.is_blank = True
    return stub, encoder.run([sample])["input_ids"][0].tolist()


def _stubs_in(call: Call, trainer: Trainer) -> list[tickets.Stub] | None:
    """Returns a stub for each row, or None where the call has images in TRL's own form."""
    if tickets.are_tickets(pixels := media_of(call)):
        return tickets.stubs_of(pixels)
    is_text = has_no_image(call) and not any("pixel" in name and name != "pixel_values" for name in _given(call))
    return [_text_row(trainer)] * len(call.get("input_ids")) if is_text else None


def _add_blank_rows(call: Call, trainer: Trainer, completion_length: int) -> tuple[int, int]:
    """Adds a row for each kind of media that only other ranks have. Returns how many, and the columns gained."""
    import torch

    ids, stubs = call.get("input_ids"), _stubs_in(call, trainer)
    on_this_rank = {"image"} if stubs is None else {kind for stub in stubs for kind in stub.sample.kinds}
    if not on_this_rank and not tickets.are_tickets(media_of(call)) and _leaves_its_images_out(call, trainer):
        stubs = None
    missing = set(from_all_ranks(trainer, list(on_this_rank))) - on_this_rank
    if stubs is None or not (blanks := [_blank_row(trainer, kind) for kind in sorted(missing)]):
        return 0, 0
    acted(__name__)
    rows = [prompt + prompt[-1:] * completion_length for _, prompt in blanks]
    width = max(ids.shape[1], *map(len, rows))
    fillers = {"input_ids": trainer.processing_class.tokenizer.pad_token_id or 0, "attention_mask": 0}
    for name, filler in fillers.items():
        grown = call.get(name).new_full((len(ids) + len(rows), width), filler)
        grown[: len(ids), width - ids.shape[1] :] = call.get(name)
        for place, row in enumerate(rows, len(ids)):
            grown[place, width - len(row) :] = grown.new_tensor(row) if name == "input_ids" else 1
        call.set(name, grown)
    if (support := call.get("sampling_mask")) is not None:
        call.set("sampling_mask", torch.cat([support, support.new_full((len(rows), *support.shape[1:]), -1)]))
    issued = trainer._prepare_input(tickets.tickets_for(stubs + [stub for stub, _ in blanks]))
    form_of(call.instance).give_tickets(call, issued)  # a model's `generate` takes tensors, whatever the trainer's form
    return len(rows), width - ids.shape[1]


def _given(call: Call) -> list[str]:
    return [name for name, value in call.kwargs.items() if value is not None and name != "pixel_attention_mask"]


@once_per_trainer
def _text_row(trainer: Trainer) -> tickets.Stub:
    return tickets.Stub(encoder_of(trainer), Sample())


def score_apart(call: Call) -> object:
    return score_in_chunks(call) if _may_wait_in_the_tower(call.instance) else DECLINED


def score_with_every_kind(chunk: Call) -> object:
    rows = len(chunk.get("input_ids"))
    # TRL names these even when they are None. A pass that does not is made without images on every rank.
    if not _may_wait_in_the_tower(chunk.instance) or chunk.by_name().keys().isdisjoint(_MEDIA_PARAMETERS):
        return chunk.run()
    if not _add_blank_rows(chunk, chunk.instance, chunk.get("logits_to_keep"))[0]:
        return chunk.run()
    if chunk.accepts("batch_size"):
        chunk.set("batch_size", len(chunk.get("input_ids")))
    balancing = outside_the_balancing_loss(beneath_peft(bare_model(chunk.instance)), lambda mask: mask[rows:].zero_())
    with balancing if chunk.get("compute_aux_loss") else nullcontext():
        result = chunk.run()
    return tuple(v[:rows] if getattr(v, "ndim", 0) else v for v in result) if type(result) is tuple else result[:rows]


def _cast_as_fsdp2_does(call: Call, trainer: Trainer) -> None:
    """It casts the other ranks' pixels as they enter `generate`, and these tickets were made after that."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    dtype = getattr(getattr(plugin, "mixed_precision_policy", None), "param_dtype", None)
    if dtype is not None and getattr(plugin, "fsdp_version", 1) == 2:
        call.set("pixel_values", call.get("pixel_values").to(dtype))


def add_to_the_rollout(call: Call) -> None:
    rollout = rollout_by(call.instance)
    if rollout is None or call.get("input_ids") is None:
        return
    # A tool may return an image to one rank, and a rank that only joins a turn has none.
    may_differ = _has_unlike_rows(rollout.trainer) or (rollout.agrees_on_turns and sees_images(rollout.trainer))
    if not may_differ or not is_in_lockstep(rollout.trainer):
        return
    import torch
    from transformers import StoppingCriteriaList

    rows = len(call.get("input_ids"))
    added, columns = _add_blank_rows(call, rollout.trainer, 0)
    if added:
        _cast_as_fsdp2_does(call, rollout.trainer)
        is_blank = torch.arange(rows + added, device=call.get("input_ids").device) >= rows
        criteria = [*(call.get("stopping_criteria") or ()), lambda *_: is_blank]
        call.set("stopping_criteria", StoppingCriteriaList(criteria))
        rollout.blank_rows[call.instance] = rows, columns


def drop_from_the_rollout(call: Call, sequences: Any) -> object:
    if (rollout := rollout_by(call.instance)) is None or call.instance not in rollout.blank_rows:
        return sequences
    rows, columns = rollout.blank_rows.pop(call.instance)
    return sequences[:rows, columns:]


FAULT = Fault(
    id="imageless-rank",
    kind="crash",
    trigger="Training under DeepSpeed or FSDP, with some rows that have no image.",
    setting="sharding beside rows without an image",
    effect="On several ranks, a rank whose batch has no image leaves the others waiting, and the job hangs.",
    remedy="That rank runs the tower on a blank image, whose gradient is zero.",
    affects={"trl": ">=0.24"},
    harms=Subject.sees_images,
    requires=["text-only-rows", "rollout-uneven-ranks"],
    errors=[
        "Detected a disagreement on list length between rank0 and rank1",
        ErrorPattern(errors.TIMED_OUT, inside=errors.IN_A_TRAINER),
        ErrorPattern(errors.UNLIKE_COLLECTIVES, inside=errors.IN_A_TRAINER),
        # The other rank's view. Anywhere but at the start of a forward, it says only that some rank has died.
        ErrorPattern("Connection closed by peer", inside=["_sync_buffers"], needs_a_traceback=True),
    ],
    upstream=["https://github.com/huggingface/trl/issues/3934"],
    trainers=BATCHED,
    feature=SEVERAL_RANKS,
    fixes=[
        *JOIN_THE_IMAGE_LOG,
        *REDEEM,
        at_scoring(split=score_apart, around=score_with_every_kind, place=places.Scoring.BLANK_ROW),
        AtTrainer("hidden states", around=score_with_every_kind, place=places.Scoring.BLANK_ROW),
        Wrap(GENERATE, prepare=add_to_the_rollout, after=drop_from_the_rollout, place=places.Generate.BLANK_ROW),
    ],
)
