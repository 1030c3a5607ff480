"""The probe of deepstack-device. It uses the stand-in for several GPUs."""

from collections.abc import Iterator

from vlfix._lab.case import Case, Unavailable, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import Hardware, build, logits, rollout
from vlfix._lab.samples import ClipGrid, ImageGrid, padded, samples
from vlfix._lab.stand_ins import cards


def _an_image_and_a_video(family: str) -> float:
    if Hardware.device != "cpu":
        raise Unavailable("the stand-in for several GPUs needs a process that sees none")
    model, batch = build(family).eval(), padded(samples(family, [1, ImageGrid(), 2], [1, ClipGrid(), 2]))
    right = logits(model, batch), rollout(model, batch, 1)[1]
    with cards.on_cards(model, cards.LAYOUTS["7B on 8 GPUs"]):
        return max(gap(logits(model, batch), right[0]), gap(rollout(model, batch, 1)[1], right[1]))


def cases() -> Iterator[Case]:
    for family in present("qwen3_vl"):
        yield case(_an_image_and_a_video, family)
