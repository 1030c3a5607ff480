"""A tiny Gemma 4 that has its tower for sound."""

import dataclasses
from typing import Any

from vlfix._lab.models import noise
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.hints import HINTS
from vlfix._seams.upstream import Module, Processor


def listener() -> tuple[Module, Processor]:
    hints = HINTS["gemma4"]
    model, processor = tiny("gemma4", dataclasses.replace(hints, parts=hints.parts | {"audio_config": {}}))
    words = "{% else %}{{ c['text'] }}"
    heard = "{% elif c['type'] == 'audio' %}" + processor.audio_token + words
    processor.chat_template = processor.chat_template.replace(words, heard)
    return model, processor


def noise_sound(seed: int, samples: int = 4000) -> Any:
    return (0.1 * noise(samples, seed=seed)).numpy()
