"""A rank with no image skips the vision tower, while the other ranks wait for it there. Videos go the same way.

ZeRO-3 and FSDP gather the tower's weights together, and DDP reduces its gradients together, so the job hangs. Such a
rank now adds one row with a blank image or video, and drops that row's results. Its gradient is exactly zero.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import beneath_peft, is_model, submodules, token_id, uses_fsdp
from vlfix._seams.subject import Subject
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.image_log import JOIN_THE_IMAGE_LOG
from vlfix._seams.trainers.media_route import with_tickets
from vlfix._seams.trainers.parts import bare_model, sees_images
from vlfix._seams.trainers.redeeming import REDEEM
from vlfix._seams.trainers.rollout import rollout_by
from vlfix._seams.trainers.samples import KINDS, Sample, blank
from vlfix._seams.trainers.scoring import at_scoring, has_no_image, images_by_row, media_of, score_in_chunks
from vlfix._seams.trainers.specs import BATCHED, SEVERAL_RANKS
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.upstream import Module, Trainer

_MEDIA_PARAMETERS = ("pixel_values", "num_images", "images", "image_inputs")


def _shared_kinds(trainer: Trainer) -> frozenset[str]:
    """Returns the kinds of media that some rows have had, on any rank, and others have lacked."""
    if trainer.accelerator.num_processes == 1 or not sees_images(trainer):
        return frozenset()
    state = state_of(trainer)
    return frozenset(kind for kind in state.kinds if not all(kind in row for row in state.kinds_of_rows))


def _is_sharded(trainer: Trainer) -> bool:
    if trainer.is_deepspeed_enabled:
        # Also with gathered weights: ZeRO-3 counts each module's forwards, and the ranks' counts must agree.
        return bool(trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)
    return uses_fsdp(trainer.model_wrapped)


def _kinds_to_score(trainer: Trainer) -> frozenset[str]:
    """Returns the kinds of media that each chunk must have."""
    # With whole weights, only the reduction of gradients waits for the tower.
    import torch

    if not (kinds := _shared_kinds(trainer)) or _is_sharded(trainer):
        return kinds
    finds_unused = not trainer.is_deepspeed_enabled and getattr(trainer.model_wrapped, "find_unused_parameters", False)
    return kinds if torch.is_grad_enabled() and not finds_unused else frozenset()


def _leaves_its_images_out(call: Call, trainer: Trainer) -> bool:
    """Says whether the caller means this pass to have no images."""
    # A perception-aware loss scores rows with placeholders and no pixels. A blank image would fill those.
    markers = {token_id(bare_model(trainer).config, kind) for kind in KINDS} - {None}
    if markers.isdisjoint(call.get("input_ids").unique().tolist()):
        return False
    if _is_sharded(trainer):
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
    return tickets.Stub(encoder, sample), encoder.run([sample])["input_ids"][0].tolist()


def _add_blank_rows(call: Call, trainer: Trainer, completion_length: int) -> tuple[int, int]:
    """Adds a row for each kind of media that only other ranks have. Returns how many, and the columns gained."""
    import torch

    ids, pixels = call.get("input_ids"), media_of(call)
    if tickets.are_tickets(pixels):
        stubs = tickets.stubs_of(pixels)
    elif has_no_image(call) and not any("pixel" in name and name != "pixel_values" for name in _given(call)):
        if _leaves_its_images_out(call, trainer):
            return 0, 0
        stubs = [_text_row(trainer)] * len(ids)
    else:
        return 0, 0
    missing = _shared_kinds(trainer).difference(*(stub.sample.kinds for stub in stubs))
    if not (blanks := [_blank_row(trainer, kind) for kind in sorted(missing)]):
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
    with_tickets(call, trainer._prepare_input(tickets.tickets_for(stubs + [stub for stub, _ in blanks])))
    return len(rows), width - ids.shape[1]


def _given(call: Call) -> list[str]:
    return [name for name, value in call.kwargs.items() if value is not None and name != "pixel_attention_mask"]


@once_per_trainer
def _text_row(trainer: Trainer) -> tickets.Stub:
    return tickets.Stub(encoder_of(trainer), Sample())


def score_apart(call: Call) -> object:
    counts = images_by_row(call)
    is_safe = counts and all(counts) and not tickets.are_tickets(media_of(call))
    return score_in_chunks(call) if _kinds_to_score(call.instance) and not is_safe else DECLINED


def _outside_the_balancing_loss(trainer: Trainer, real_rows: int) -> AbstractContextManager[Any]:
    """Keeps the blank rows out of the experts' balancing loss."""
    # That loss counts the tokens in the mask that the backbone was called with. The backbone keeps a true copy.

    def mask_the_blank_rows(_: Module, args: object, kwargs: dict[str, object]) -> tuple[Any, dict[str, Any]]:
        mask: Any = kwargs.get("attention_mask")
        if getattr(mask, "ndim", 0) == 2:
            kwargs = kwargs | {"attention_mask": mask.clone()}
            mask[real_rows:] = 0
        return args, kwargs

    model = beneath_peft(bare_model(trainer))
    head = model.get_output_embeddings()
    headless = [part for part in submodules(model) if is_model(type(part)) and head not in submodules(part)]
    embeddings = model.get_input_embeddings()
    backbone = next((part for part in headless if embeddings in submodules(part)), None)
    return backbone.register_forward_pre_hook(mask_the_blank_rows, with_kwargs=True) if backbone else nullcontext()


def score_with_every_kind(chunk: Call) -> object:
    rows = len(chunk.get("input_ids"))
    # TRL names these even when they are None. A pass that does not is made without images on every rank.
    if not _kinds_to_score(chunk.instance) or chunk.by_name().keys().isdisjoint(_MEDIA_PARAMETERS):
        return chunk.run()
    if not _add_blank_rows(chunk, chunk.instance, chunk.get("logits_to_keep"))[0]:
        return chunk.run()
    if chunk.accepts("batch_size"):
        chunk.set("batch_size", len(chunk.get("input_ids")))
    with _outside_the_balancing_loss(chunk.instance, rows) if chunk.get("compute_aux_loss") else nullcontext():
        result = chunk.run()
    return tuple(v[:rows] if getattr(v, "ndim", 0) else v for v in result) if type(result) is tuple else result[:rows]


def add_to_the_rollout(call: Call) -> None:
    rollout = rollout_by(call.instance)
    if rollout is None or call.get("input_ids") is None or not _shared_kinds(rollout.trainer):
        return
    if not _is_sharded(rollout.trainer):
        return
    import torch
    from transformers import StoppingCriteriaList

    rows = len(call.get("input_ids"))
    added, columns = _add_blank_rows(call, rollout.trainer, 0)
    if added:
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
    trigger="Training on several GPUs, with some rows that have no image.",
    effect="On several ranks, a rank whose batch has no image leaves the others waiting, and the job hangs.",
    remedy="That rank runs the tower on a blank image, whose gradient is zero.",
    affects={"trl": ">=0.24"},
    harms=Subject.sees_images,
    requires=["text-only-rows"],
    errors=[
        "Detected a disagreement on list length between rank0 and rank1",
        ErrorPattern(errors.TIMED_OUT, inside=errors.IN_A_TRAINER),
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
