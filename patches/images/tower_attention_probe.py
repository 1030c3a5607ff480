"""The probe of tower-attention."""

from collections.abc import Iterator

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import Hardware, logits
from vlfix._lab.shrinking import tiny
from vlfix._lab.stand_ins.flash import flash_attention
from vlfix._lab.steps.batches import batch_error
from vlfix._lab.steps.plan import noise_image


def _with_flash_attention(family: str) -> float:
    model, processor = tiny(family)
    images = [[noise_image(0, (64, 64)), noise_image(1, (192, 64))]]
    inputs = dict(processor(text=[processor.image_token * 2], images=images, return_tensors="pt"))
    right = logits(model.to(Hardware.device), inputs)
    with flash_attention(model, takes_fp32=True):
        return gap(logits(model, inputs), right)


def cases() -> Iterator[Case]:
    if is_loaded_within("transformers", ">=4.53,<5.21"):
        yield case(_with_flash_attention, "mistral3")
    for family in present("minimax_m3_vl"):
        yield case(batch_error, family, "s w")
