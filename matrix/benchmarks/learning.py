"""A task that needs the image after the first token: the first is fixed, and the next three must name its colour."""

from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset
from PIL import Image
from trl import GRPOTrainer

import vlfix
from vlfix._lab.families import processor
from vlfix._lab.families.parts import FIRST_WORD, VOCABULARY
from vlfix._lab.models import build
from vlfix._lab.steps.written import arguments

from .measure import Row, row

_OPENING, _WORD_FOR = FIRST_WORD + 1, {"red": FIRST_WORD + 1, "blue": FIRST_WORD + 2}


def reward_curve(steps: int = 60) -> list[float]:
    """The mean reward of each step. Guessing earns 0.5."""
    curve = []

    def reward(completion_ids: list[list[int]], colour: list[str], **_: Any) -> list[float]:
        scores = [ids[1:].count(_WORD_FOR[name]) / 3 for ids, name in zip(completion_ids, colour, strict=True)]
        curve.append(round(sum(scores) / len(scores), 3))
        return scores

    prompt = [{"role": "user", "content": "Colour?"}]
    rows = [{"prompt": prompt, "image": Image.new("RGB", (16, 16), name), "colour": name} for name in _WORD_FOR]
    others = [token for token in range(VOCABULARY) if token not in _WORD_FOR.values()]
    sampling = {"suppress_tokens": others, "begin_suppress_tokens": list(set(_WORD_FOR.values()) - {_OPENING})}
    sizes = {"per_device_train_batch_size": 32, "num_generations": 16, "max_completion_length": 4, "max_steps": steps}
    settings = arguments(gradient_checkpointing=True, learning_rate=1e-3, generation_kwargs=sampling, **sizes)
    parts = {"args": settings, "train_dataset": Dataset.from_list(rows), "processing_class": processor("llava")}
    GRPOTrainer(build("llava"), reward, **parts).train()
    return curve


def rewards() -> Iterator[Row]:
    torch.set_num_threads(1)
    for side in ("stock", "patched"):
        curve = reward_curve()
        yield row(f"A tiny LLaVA's mean reward in its last 10 steps, {side}", sum(curve[-10:]) / 10, curve=curve)
        vlfix.apply()
