"""Measures of a model and its processor, with no trainer."""

import torch

from vlfix._lab.case import Batch, gap
from vlfix._lab.models import enable_checkpointing, placed
from vlfix._lab.steps.alone import Reference, checked_reference, gradient_gap
from vlfix._lab.steps.plan import Plan
from vlfix._seams.upstream import Module, Tensor


def _prompts(reference: Reference, rows: list[int]) -> Batch:
    plan, processor = reference.plan, reference.processor
    turns = [[{"role": "user", "content": [*plan.media(r), {"type": "text", "text": plan.question(r)}]}] for r in rows]
    texts = [processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False) for turn in turns]
    images = [[part["image"] for part in plan.media(row)] for row in rows]
    batch = processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
    return placed(dict(batch), reference.bare)


def _last_logits(model: Module, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False).logits[:, -3:]


def batch_error(family: str, rows: str) -> float:
    """Measures each row in a batch that is padded on the left, against that row alone."""
    reference, every = checked_reference(Plan(family, rows.split())), list(range(len(rows.split())))
    alone = [_last_logits(reference.bare, _prompts(reference, [row])) for row in every]
    return gap(_last_logits(reference.bare, _prompts(reference, every)), torch.cat(alone))


def reentrant_error(family: str) -> float:
    """Returns the worst weight's gradient, against the same pass with no checkpointing."""
    reference = checked_reference(Plan(family, ["s", "w"]))
    model, batch = reference.bare.train(), _prompts(reference, [0, 1])

    def gradient() -> dict[str, Tensor]:
        model.zero_grad()
        _last_logits(model, batch).log_softmax(-1)[..., 40].sum().backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    right = gradient()
    enable_checkpointing(model, reentrant=True)
    return gradient_gap(gradient(), right)
