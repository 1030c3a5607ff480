"""The probe of several-returns."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.models import Hardware, build, rollout
from vlfix._lab.samples import ImageGrid, padded, samples
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import Plan


def _two_of_each(family: str) -> float:
    model = build(family).eval()
    batch = padded(samples(family, [1, ImageGrid(), 1, ImageGrid(), 1], [2, ImageGrid(), 3]))
    right = rollout(model, batch, 1)[1].repeat_interleave(2, 0)
    return gap(rollout(model, batch, 1, do_sample=True, num_return_sequences=2)[1], right)


def _two_of_each_with_videos(family: str) -> float:
    plan, (model, processor) = Plan(family, ["vv", "v"]), tiny(family)
    turns = [[{"role": "user", "content": plan.media(row)}] for row in (0, 1)]
    videos = [part["video"] for row in (0, 1) for part in plan.media(row)]
    batch = dict(processor(text=processor.apply_chat_template(turns), videos=videos, padding=True, return_tensors="pt"))
    right = rollout(model.to(Hardware.device), batch, 1)[1].repeat_interleave(2, 0)
    return gap(rollout(model, batch, 1, do_sample=True, num_return_sequences=2)[1], right)


def cases() -> Iterator[Case]:
    for family in present("llava", "qwen2_vl", "gemma3"):
        yield case(_two_of_each, family)
    if RELEASE >= (4, 53):  # where the tiny model has a video processor
        yield case(_two_of_each_with_videos, "llava_onevision")
