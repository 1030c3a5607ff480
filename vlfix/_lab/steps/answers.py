"""Conversations of several turns with media, and which of their tokens are the answers."""

import copy
from typing import Any

from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import noise_image
from vlfix._seams.upstream import Processor

ANSWERS = (["Yes", "Yes"], ["A longer one"])
"""Each conversation's. Equal ones show whether each is found in its own place."""


def with_answers(processor: Processor, has_an_end: bool = True) -> Processor:
    """Returns a copy whose template writes an assistant's turn as the reference does, and marks its tokens."""
    words = "{% for c in m['content'] %}{{ c['text'] }}{% endfor %}" + "<eos>" * has_an_end
    turn = "{% if m['role'] == 'assistant' %}<turn>A:{% generation %}" + words + "{% endgeneration %}{% else %}<turn>"
    processor = copy.copy(processor)
    template = processor.chat_template.replace("messages %}<turn>", "messages %}" + turn)
    processor.chat_template = template.replace("<eos>{% endfor %}{% if add", "<eos>{% endif %}{% endfor %}{% if add")
    return processor


def conversation(row: int) -> list[dict[str, Any]]:
    """Each question has an image, and repeats its answer."""
    turns: list[dict[str, Any]] = []
    for number, answer in enumerate(ANSWERS[row]):
        image, words = {"type": "image", "image": noise_image(number, (64, 64))}, {"type": "text", "text": answer}
        turns += [{"role": "user", "content": [image, words]}, {"role": "assistant", "content": [words]}]
    return turns


def right_mask(processor: Processor, ids: list[int]) -> list[int]:
    """Reads it off the ids: an answer runs from the template's `<turn>A:` through the next `<eos>`."""
    opening = processor.tokenizer.encode("<turn>A:", add_special_tokens=False)
    mask, is_inside = [], False
    for column, token in enumerate(ids):
        is_inside |= ids[max(column - len(opening), 0) : column] == opening
        mask.append(int(is_inside))
        is_inside &= token != processor.tokenizer.eos_token_id
    return mask


def mask_error(family: str) -> float:
    """Returns the number of tokens that the processor's assistant mask has wrong."""
    processor, conversations = with_answers(tiny(family)[1]), list(map(conversation, range(len(ANSWERS))))
    asked = dict.fromkeys(("tokenize", "return_dict", "return_assistant_tokens_mask", "padding"), True)
    output = processor.apply_chat_template(conversations, return_tensors="pt", **asked)
    right = output["input_ids"].new_tensor([right_mask(processor, ids) for ids in output["input_ids"].tolist()])
    return int((output["assistant_masks"] != right).sum()) if right.any() else float("inf")
