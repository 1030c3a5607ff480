"""The probe of resume-weights."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.resuming import resume_error, trainer_in


def _resumed(family: str, adapter: str) -> float:
    beta = 0.04 if adapter else 0.0
    return resume_error(lambda folder: trainer_in(folder, family, adapter, max_steps=2, save_steps=1, beta=beta), 1)


def cases() -> Iterator[Case]:
    if has_trl(">=0.20"):
        yield case(_resumed, "qwen2_5_vl", "")
        yield case(_resumed, "llava", "given")
