"""`max_prompt_length` cuts a prompt's image tokens, which crashes, or its assistant header, which does not.

Dropping a prompt's first words is what the setting asks for, and stays allowed.
"""

import functools
import sys
from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap

from ._models import token_id
from ._trainer import ROLLOUT, config_of, images_of, in_parts, opening_rows, processor_through, sees_images


def _header_length(processor: Any) -> int:
    if not getattr(processor, "chat_template", None):
        return 1
    turn = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    texts = [processor.apply_chat_template(turn, add_generation_prompt=flag, tokenize=False) for flag in (False, True)]
    plain, prompted = (len(processor.tokenizer(text, add_special_tokens=False)["input_ids"]) for text in texts)
    return max(prompted - plain, 1)


def _kept(trainer: Any, ids: list[int]) -> list[int]:
    """The places that survive this release's truncation."""
    limit, places = trainer.max_prompt_length, list(range(len(ids)))
    if not hasattr(sys.modules["trl.trainer.grpo_trainer"], "truncate_with_protected_tokens"):
        return places[-limit:] if trainer.processing_class.tokenizer.truncation_side == "left" else places[:limit]
    protected = {getattr(trainer, f"{kind}_token_id", None) for kind in ("image", "vision_start", "vision_end")}
    return sorted(sorted(places, key=lambda place: ids[place] in protected)[-limit:])


def _check(trainer: Any, processor: Any, ids: list[int]) -> None:
    if len(ids) <= trainer.max_prompt_length:
        return
    lost = set(range(len(ids))).difference(_kept(trainer, ids))
    markers = {token_id(config_of(trainer), kind) for kind in ("image", "video")}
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


def _checked(trainer: Any, processor: Any, *args: Any, **options: Any) -> Any:
    truncates = bool(options.get("truncation"))
    whole = processor(*args, **(options | {"truncation": False, "max_length": None} if truncates else options))
    if not hasattr(whole["input_ids"], "tolist"):
        return processor(*args, **options) if truncates else whole
    for ids, mask in zip(whole["input_ids"], whole["attention_mask"], strict=True):
        _check(trainer, processor, ids[mask.bool()].tolist())
    is_cut = truncates and whole["input_ids"].shape[1] > trainer.max_prompt_length
    return processor(*args, **options) if is_cut else whole


def _check_opening_rows(trainer: Any) -> None:
    processor = trainer.processing_class
    for row in opening_rows(trainer):
        images = images_of(row)
        text = in_parts(row["prompt"], len(images))
        if not isinstance(text, str):
            text = processor.apply_chat_template(text, add_generation_prompt=True, tokenize=False)
        try:
            ids = processor(text=[text], images=[images] if images else None, add_special_tokens=False)["input_ids"]
        except Exception:
            return  # a subclass may prepare its rows in its own way; each batch is still checked
        _check(trainer, processor, [int(token) for token in ids[0]])


def refuse_harmful_cuts(call: Call) -> Any:
    trainer = call.instance
    if getattr(trainer, "max_prompt_length", None) is None or not sees_images(trainer):
        return call.run()
    if not vars(trainer).get("_vlfix_saw_lengths"):
        _check_opening_rows(trainer)
        trainer._vlfix_saw_lengths = True
    with processor_through(trainer, functools.partial(_checked, trainer)):
        return call.run()


FAULT = Fault(
    id="prompt-truncation",
    effect="max_prompt_length cuts image tokens, which crashes, or the assistant header, which is silent.",
    remedy="Such a cut is refused, with the prompt's length.",
    affects={"trl": ">=0.20,<0.26"},
    errors=["Mismatch in `image` token count between text and `input_ids`", "is too small for the protected tokens"],
    fixes=[Wrap(ROLLOUT, around=refuse_harmful_cuts)],
    probe="refusals:short_limit",
)
