"""The probe of prompt-truncation."""

from collections.abc import Iterator

from trl import GRPOConfig

from vlfix._lab.case import Case, case
from vlfix._lab.steps.written import WrittenStep, right_or_refused


def _limit(family: str, tokens: int) -> float:
    return right_or_refused(WrittenStep(family, max_prompt_length=tokens), f"max_prompt_length={tokens} would cut")


def cases() -> Iterator[Case]:
    if "max_prompt_length" in GRPOConfig.__dataclass_fields__:
        yield case(_limit, "qwen2_5_vl", 4)
        yield case(_limit, "qwen2_5_vl", 12)
