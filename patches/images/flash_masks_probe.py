"""The probe of flash-masks. It uses the stand-in for the kernels."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, samples
from vlfix._lab.stand_ins.flash import flash_attention


def flash_error(family: str, has_an_image: bool = True) -> float:
    (row,) = samples(family, [2, ImageGrid(), 3] if has_an_image else [6])
    right = logits(model := build(family, "eager"), row.inputs)
    with flash_attention(model, takes_fp32=True):
        return gap(logits(model, row.inputs), right)


def _right_or_refused(family: str) -> float:
    try:
        return flash_error(family)
    except ValueError as error:
        if "flash attention" in str(error).lower():
            return 0
        raise


def cases() -> Iterator[Case]:
    for family in present("gemma3"):
        yield case(_right_or_refused, family)
