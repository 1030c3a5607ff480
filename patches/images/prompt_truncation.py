"""`max_prompt_length` cuts a prompt's image tokens, which crashes, or its assistant header, which does not.

Dropping a prompt's first words is what the setting asks for, and stays allowed.
"""

import sys

from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import errors, places
from vlfix._seams.models import token_id
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model, sees_images
from vlfix._seams.trainers.rollout import Rollout, at_processor
from vlfix._seams.trainers.rows import READ_AHEAD, images_of, in_parts, opening_rows
from vlfix._seams.trainers.specs import GRPO
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Processor, Trainer


def _header_length(processor: Processor) -> int:
    if not getattr(processor, "chat_template", None):
        return 1
    turn = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    texts = [processor.apply_chat_template(turn, add_generation_prompt=flag, tokenize=False) for flag in (False, True)]
    plain, prompted = (len(processor.tokenizer(text, add_special_tokens=False)["input_ids"]) for text in texts)
    return max(prompted - plain, 1)


def _kept(trainer: Trainer, ids: list[int]) -> list[int]:
    """Returns the places that survive this release's truncation."""
    limit, indexes = trainer.max_prompt_length, list(range(len(ids)))
    if not hasattr(sys.modules[GRPO.module], "truncate_with_protected_tokens"):
        return indexes[-limit:] if trainer.processing_class.tokenizer.truncation_side == "left" else indexes[:limit]
    protected = {getattr(trainer, f"{kind}_token_id", None) for kind in ("image", "vision_start", "vision_end")}
    return sorted(sorted(indexes, key=lambda place: ids[place] in protected)[-limit:])


def _check(trainer: Trainer, processor: Processor, ids: list[int]) -> None:
    if len(ids) <= trainer.max_prompt_length:
        return
    lost = set(range(len(ids))).difference(_kept(trainer, ids))
    markers = {token_id(bare_model(trainer).config, kind) for kind in ("image", "video")}
    if any(ids[place] in markers for place in lost):
        casualty = "image tokens"
    elif max(lost) >= len(ids) - _header_length(processor):
        casualty = "assistant header"
    else:
        return
    raise ValueError(
        f"vlfix: max_prompt_length={trainer.max_prompt_length} would cut the {casualty} from a prompt of {len(ids)} "
        "tokens. Set max_prompt_length=None, or use smaller images or shorter prompts."
    )


def check_the_batch(rollout: Rollout, call: Call) -> object:
    trainer, truncates = rollout.trainer, bool(call.get("truncation"))
    if getattr(trainer, "max_prompt_length", None) is None:
        return call.run()
    uncut = call.copy()
    uncut.kwargs |= {"truncation": False, "max_length": None} if truncates else {}
    whole = uncut.run()
    if not hasattr(whole["input_ids"], "tolist"):
        return call.run() if truncates else whole
    for ids, mask in zip(whole["input_ids"], whole["attention_mask"], strict=True):
        _check(trainer, call.instance, ids[mask.bool()].tolist())
    return call.run() if truncates and whole["input_ids"].shape[1] > trainer.max_prompt_length else whole


def check_opening_rows(call: Call) -> None:
    trainer, processor = call.instance, call.instance.processing_class
    if getattr(trainer, "max_prompt_length", None) is None or not sees_images(trainer):
        return
    for row in opening_rows(trainer, call.get("inputs")) if state_of(trainer).is_first(check_opening_rows) else ():
        images = images_of(row)
        text = in_parts(row["prompt"], len(images))
        try:
            if not isinstance(text, str):
                text = processor.apply_chat_template(text, add_generation_prompt=True, tokenize=False)
            ids = processor(text=[text], images=[images] if images else None, add_special_tokens=False)["input_ids"]
        except Exception as error:  # the call is ours, and the trainer's own may well go through
            return announce(f"prompt lengths will be checked batch by batch, since reading ahead gave {error!r}")
        _check(trainer, processor, [int(token) for token in ids[0]])


FAULT = Fault(
    id="prompt-truncation",
    kind="guard",
    trigger="Leaving max_prompt_length below the length of a prompt with its images.",
    setting="max_prompt_length",
    effect="max_prompt_length cuts image tokens, which crashes, or the assistant header, which is silent.",
    remedy="Such a cut is refused, with the prompt's length.",
    affects={"trl": ">=0.20,<0.26"},
    harms=Subject.sees_images,
    errors=[
        ErrorPattern(errors.CUT_IN_THE_PROCESSOR, outside=errors.IN_AN_OFFLINE_TRAINER),
        "is too small for the protected tokens",
        ErrorPattern(
            errors.FEWER_TOKENS,
            near=errors.IN_A_ROLLOUT,
            outside=errors.IN_AN_OFFLINE_TRAINER,
            sizes=lambda tokens, features: tokens < features,
        ),
    ],
    fixes=[
        *at_processor("__call__", check_the_batch, places.AtProcessor.TRUNCATION),
        AtTrainer("rollout", check=check_opening_rows, place=places.AtRollout.PROMPT_LENGTHS),
        READ_AHEAD,
    ],
)
