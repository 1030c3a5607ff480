"""The probe of masked-images."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.tool_calls import RETURNED, tool_step


def _beside_a_truncated_completion(family: str) -> float:
    """The completions that call a tool never end, and are masked. The others are judged."""
    settings = {"mask_truncated_completions": True, "max_completion_length": 100}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    return tool_step(family, "s w", calls=(1, 0, 1, 0), settings=settings)(RETURNED)


def cases() -> Iterator[Case]:
    if has_trl(">=1.10"):
        yield case(_beside_a_truncated_completion, "qwen2_5_vl")
