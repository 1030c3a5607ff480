"""The probe of repeated-text."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import noise_image


def _words_between_images(family: str) -> float:
    processor = tiny(family)[1]
    images = [noise_image(number, (64, 64)) for number in range(2)]
    (ids,) = processor(text=[processor.image_token.join(["A", "B", "C"])], images=[images])["input_ids"]
    return float(processor.tokenizer.decode(ids, skip_special_tokens=True) != "ABC")


def cases() -> Iterator[Case]:
    for family in present("lfm2_vl"):
        yield case(_words_between_images, family)
