"""The probe of turn-images."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.answers import conversation


def _against_a_plain_call(family: str) -> float:
    processor, turns = tiny(family)[1], conversation(0)
    images = [part["image"] for turn in turns for part in turn["content"] if "image" in part]
    text = processor.apply_chat_template(turns, tokenize=False)
    right = processor(text=[text], images=[images], return_tensors="pt")
    found = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
    return gap(found["pixel_values"], right["pixel_values"])


def cases() -> Iterator[Case]:
    for family in present("gemma3", "smolvlm", "llava") if RELEASE >= (4, 53) else ():
        yield case(_against_a_plain_call, family)
