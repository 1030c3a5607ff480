"""Rows that call a tool no, one or two times."""

import pytest
from stacks import needs

pytest.importorskip("trl")

from sampling import sampled

from matrix.kinds.step_trials import TOOL_CASES, with_a_tool
from matrix.kinds.trials import cells_of
from vlfix._lab.case import TOLERANCE
from vlfix._lab.steps.tool_calls import tool_step_error
from vlfix._lab.verdicts import RIGHT

pytestmark = needs(trl=">=1.20")
FAMILIES = ("qwen2_5_vl", "gemma3", "idefics3", "llava", "mistral3", "llama4")


@pytest.mark.parametrize(("family", "name"), sampled([(f, name) for f in FAMILIES for name in TOOL_CASES], 4))
def test_each_turn_equals_that_sample_alone(family, name):
    *_, cell = cells_of(family, {name: with_a_tool(family, TOOL_CASES[name])})
    assert cell.verdict == RIGHT, cell


@pytest.mark.parametrize("family", sampled([(family,) for family in FAMILIES], 2))
def test_beside_a_text_only_row(patched, family):
    assert tool_step_error(family, "s -") < TOLERANCE


def test_text_after_a_prompt_with_a_video(patched):
    assert tool_step_error("qwen2_5_vl", "v s", returned=None) < TOLERANCE
