"""A tool that returns an image, in the middle of some rows' completions."""

import pytest
from stacks import needs

pytest.importorskip("trl")

from vlfix._lab.case import TOLERANCE
from vlfix._lab.steps.tool_calls import tool_step_error


@needs(trl=">=1.20")
@pytest.mark.parametrize("rows", ["s -", "- -", pytest.param("s s", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "idefics3"])
def test_the_later_turn_and_the_loss_see_the_image(patched, family, rows):
    assert tool_step_error(family, rows) < TOLERANCE
