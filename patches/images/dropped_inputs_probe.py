"""The probe of dropped-inputs."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.judge import step_error
from vlfix._lab.steps.tool_calls import RETURNED, tool_step_error


def _with_a_tool(family: str, result: str) -> float:
    return tool_step_error(family, "s w", RETURNED if result == "image" else None)


def cases() -> Iterator[Case]:
    yield case(step_error, "mllama", "s w")
    if has_trl(">=0.24"):
        yield case(step_error, "llava_onevision", "sw t")
    if has_trl(">=1.2"):
        yield case(_with_a_tool, "qwen2_5_vl", "text")
        yield case(_with_a_tool, "llava", "image")
    if has_trl(">=0.23"):
        yield case(step_error, "gemma3", "s w", "OnlineDPO")
