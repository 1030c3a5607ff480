"""The probe of padding-side."""

import tempfile
from collections.abc import Iterator
from typing import Any

from vlfix._lab import families
from vlfix._lab.case import Case, case, gap
from vlfix._lab.sounds import listener, noise_sound


def _set_on_the_processor(family: str) -> float:
    processor = families.processor(family)
    processor.padding_side = "right"
    return float(not processor(text=["A", "Longer"], padding=True)["attention_mask"][0][0])


def _a_sound_beside_left_padding(_: str) -> float:
    processor = listener()[1]
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        loaded = [processor.from_pretrained(folder, **options) for options in ({"padding_side": "left"}, {})]
    given: dict[str, object] = {"text": [processor.audio_token] * 2, "audio": [noise_sound(0), noise_sound(1, 8000)]}
    options = {"padding": True, "return_tensors": "pt"}

    def features(each: Any) -> Any:
        return each(**given, audio_kwargs=options | {"truncation": False}, text_kwargs=dict(options))["input_features"]

    return gap(*map(features, loaded))


def cases() -> Iterator[Case]:
    yield case(_set_on_the_processor, "llava")
    for family in families.present("gemma4"):
        yield case(_a_sound_beside_left_padding, family)
