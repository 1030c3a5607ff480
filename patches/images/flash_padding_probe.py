"""The probe of flash-padding. It uses the stand-in for the kernels."""

from collections.abc import Iterator

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.case import Case, case, gap
from vlfix._lab.models import Hardware, logits
from vlfix._lab.shrinking import tiny
from vlfix._lab.stand_ins.flash import flash_attention
from vlfix._lab.steps.plan import noise_image


def kernel_error(family: str, name: str = "kernels-community/flash-attn2") -> float:
    model, processor = tiny(family)
    images = [[noise_image(0, (64, 128)), noise_image(1, (192, 64))]]
    text = [str(processor.image_token) * 2]
    inputs = dict(processor(text=text, images=images, do_image_splitting=False, return_tensors="pt"))
    right = logits(model.to(Hardware.device), inputs)
    with flash_attention(model, name, takes_fp32=True):
        return gap(logits(model, inputs), right)


def cases() -> Iterator[Case]:
    if is_loaded_within("transformers", ">=4.54"):
        yield case(kernel_error, "idefics2")
