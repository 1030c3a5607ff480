"""A rank with no image skips the vision tower, while the other ranks wait for it there.

ZeRO-3 and FSDP gather the tower's weights together, and DDP reduces its gradients together, so the job hangs. Such a
rank now adds one row with a blank picture, and drops that row's results. Its gradient is exactly zero.
"""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams.generate import BLANK_ROW, GENERATE
from vlfix._seams.models import Tensor
from vlfix._seams.trainers.adapters import AtTrainer, sees_images, state_of, uses_fsdp
from vlfix._seams.trainers.encodings import PER_TOKEN
from vlfix._seams.trainers.pixels import PER_IMAGE, WITH_PIXELS, is_laid_out_by_row
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, rollout_by
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.scoring import (
    WITH_BLANK_ROW,
    at_scoring,
    drop_images,
    has_no_image,
    score_in_chunks,
    take_whole,
)


def _blank_row(trainer: Any) -> dict[str, Tensor]:
    notes = state_of(trainer).notes
    if "imageless-rank" not in notes:
        from PIL import Image

        processor = trainer.processing_class
        turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "."}]}]
        text = processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        # White, since the Idefics line takes an all-zero picture for padding.
        row = processor(text=[text], images=[[Image.new("RGB", (64, 64), "white")]], return_tensors="pt")
        notes["imageless-rank"] = {name: trainer._prepare_input(value) for name, value in row.items()}
    return dict(notes["imageless-rank"])


def _add_blank_row(call: Call, trainer: Any, completion_length: int) -> int:
    """Returns how many columns of padding the real rows gained on their left."""
    import torch

    blank, ids = _blank_row(trainer), call.get("input_ids")
    length = blank["input_ids"].shape[1] + completion_length
    width = max(ids.shape[1], length)
    filler = {"input_ids": trainer.processing_class.tokenizer.pad_token_id or 0, "sampling_mask": -1}
    for name in (*PER_TOKEN, "sampling_mask"):
        rows = call.get(name)
        if rows is None and (name not in blank or not (call.accepts(name) or call.parameters.takes_any_keyword)):
            continue
        rows = torch.zeros_like(ids) if rows is None else rows[:, -ids.shape[1] :]
        grown = rows.new_full((len(rows) + 1, width, *rows.shape[2:]), filler.get(name, 0))
        grown[:-1, width - rows.shape[1] :] = rows
        if name in blank:
            grown[-1, width - length : width - completion_length] = blank[name][0]
            grown[-1, width - completion_length :] = blank[name][0, -1]
        call.set(name, grown)
    for name in {*WITH_PIXELS, *PER_IMAGE} & blank.keys():
        if call.accepts(name) or call.parameters.takes_any_keyword:
            others = [torch.zeros_like(blank[name])] * len(ids) if is_laid_out_by_row(blank) else []
            call.set(name, torch.cat([*others, blank[name]]))
    return int(width - ids.shape[1])


def _shares_a_tower(trainer: Any) -> bool:
    return state_of(trainer).has_image_column and trainer.accelerator.num_processes > 1 and sees_images(trainer)


def score_apart(call: Call) -> Any:
    counts = call.get("num_images")
    return score_in_chunks(call) if _shares_a_tower(call.instance) and not (counts and all(counts)) else DECLINED


def score_with_a_picture(chunk: Call) -> Any:
    trainer, rows = chunk.instance, len(chunk.get("input_ids"))
    if not _shares_a_tower(trainer) or not has_no_image(chunk):
        return chunk.run()
    drop_images(chunk)
    _add_blank_row(chunk, trainer, chunk.get("logits_to_keep"))
    chunk.set("num_images", [0] * rows + [1])
    chunk.set("batch_size", rows + 1)
    pixels = chunk.get("pixel_values")
    if chunk.accepts("num_tiles") and (
        chunk.get("spatial_shapes") is not None or (pixels.ndim == 4 and len(pixels) > 1)
    ):
        chunk.set("num_tiles", [0] * rows + [len(pixels)])
    take_whole(chunk)
    return tuple(value[:-1] if getattr(value, "ndim", 0) else value for value in chunk.run())


def _rolls_out_sharded(trainer: Any) -> bool:
    if trainer.is_deepspeed_enabled:
        # Also with gathered weights: ZeRO-3 counts each module's forwards, and the ranks' counts must agree.
        return bool(trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)
    return uses_fsdp(trainer.model_wrapped)


def join_the_image_log(call: Call) -> Any:
    """Ranks that have images gather them for the log as their last act, and would wait there for this one."""
    trainer, rows = call.instance, call.get("inputs")
    log = getattr(trainer, "_logs", {}).get("images")
    if log is None or not _shares_a_tower(trainer) or any(map(images_of, rows)) or trainer.use_vllm:
        return call.run()
    from accelerate.utils import gather_object

    gathered: list[Any] = []
    trainer._logs["images"] = gathered
    try:
        batch = call.run()
    finally:
        trainer._logs["images"] = log
    if not gathered and getattr(trainer, "log_multimodal", True):
        gathered = gather_object([[] for _ in rows])
    log.extend(gathered)
    return batch


def generate_with_a_picture(call: Call) -> Any:
    rollout = rollout_by(call.instance)
    if rollout is None or call.get("pixel_values") is not None or call.get("input_ids") is None:
        return call.run()
    if not _shares_a_tower(trainer := rollout.trainer) or not _rolls_out_sharded(trainer):
        return call.run()
    import torch
    from transformers import StoppingCriteriaList

    rows = len(call.get("input_ids"))
    added = _add_blank_row(call, trainer, 0)
    is_blank = torch.arange(rows + 1, device=call.get("input_ids").device) == rows
    call.set("stopping_criteria", StoppingCriteriaList([*(call.get("stopping_criteria") or ()), lambda *_: is_blank]))
    return call.run()[:-1, added:]


FAULT = Fault(
    id="imageless-rank",
    kind="crash",
    trigger="Training on several GPUs, with some rows that have no image.",
    effect="On several ranks, a rank whose batch has no image leaves the others waiting, and the job hangs.",
    remedy="That rank runs the tower on a blank picture, whose gradient is zero.",
    affects={"trl": ">=0.24"},
    requires=["text-only-rows"],
    errors=["Detected a disagreement on list length between rank0 and rank1"],
    upstream=["https://github.com/huggingface/trl/issues/3934"],
    fixes=[
        *FOLLOW_ROLLOUTS,
        AtTrainer("rollout", around=join_the_image_log, order=1),
        at_scoring(split=score_apart, around=score_with_a_picture, order=WITH_BLANK_ROW),
        Wrap(GENERATE, around=generate_with_a_picture, order=BLANK_ROW),
    ],
)
