"""The probe of padding-side."""

import tempfile
from collections.abc import Iterator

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
    given |= {"audio_kwargs": {"truncation": False, "padding": True}, "text_kwargs": {"padding": True}}
    return gap(*(each(**given, return_tensors="pt")["input_features"] for each in loaded))


def cases() -> Iterator[Case]:
    yield case(_set_on_the_processor, "llava")
    for family in families.present("gemma4"):
        yield case(_a_sound_beside_left_padding, family)
