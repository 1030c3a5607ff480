"""The census's steps with a tool. In each, the four completions call it no, one, two and no times."""

from dataclasses import dataclass

from vlfix._lab.steps.tool_calls import RETURNED


@dataclass(frozen=True)
class ToolCase:
    rows: str
    returned: object
    source: str = "column"
    is_an_environment: bool = False


TOOL_CASES = {
    "text, beside a column": ToolCase("s w", None),
    "images, beside a column": ToolCase("s w", RETURNED),
    "images from an environment": ToolCase("- -", RETURNED, "messages", is_an_environment=True),
}
