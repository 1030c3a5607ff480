"""The probe of flash-precision. It uses the stand-in for the kernels."""

from collections.abc import Iterator

from transformers import GenerationMixin

from vlfix._lab.case import Case, case
from vlfix._lab.steps.conditions import with_flash
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING, step_in_roundings


def _default_precision(family: str, adapters: str = "") -> float:
    return step_in_roundings(with_flash(Plan(family, ["s", "s"], precision="autocast", is_lora=bool(adapters))))


def cases() -> Iterator[Case]:
    yield case(_default_precision, "llava", "lora", tolerance=MOST_TIMES_THE_ROUNDING)
    if hasattr(GenerationMixin, "_prepare_multimodal_encoder_kwargs_for_generation"):
        yield case(_default_precision, "qwen2_5_vl", tolerance=MOST_TIMES_THE_ROUNDING)
