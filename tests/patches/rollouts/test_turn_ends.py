"""A completion ends with its turn, however it was sampled."""

import pytest
from stacks import WITH_ONLINE_DPO, needs

pytest.importorskip("trl")

from turn_ends import ANSWER, CALL, share_past_the_turn, step

import vlfix


@needs(trl=">=1.10,<1.14.2")
@pytest.mark.parametrize("way", ["tools", "one turn", "OnlineDPO"])
def test_stock_trains_past_the_turn(way):
    assert share_past_the_turn(way) == 1


@needs(trl=">=1.10")
def test_with_tools_the_ids_are_the_chat_templates(patched):
    texts, _ = step("tools")
    assert set(texts) == {f"{CALL}\n<turn>seen<end>\n<turn>A:{ANSWER}"}


@needs(trl=">=1.0")
def test_a_rollout_funcs_completion_is_cut_and_not_called_truncated(patched):
    texts, trainer = step("one turn", mask_truncated_completions=True)
    assert set(texts) == {ANSWER} and trainer.state.log_history[-1]["completions/clipped_ratio"] == 0


@needs(trl=WITH_ONLINE_DPO)
def test_online_dpo_ends_there_and_takes_no_penalty():
    vlfix.apply(strict=True)
    texts, trainer = step("OnlineDPO", missing_eos_penalty=8.0)
    assert set(texts) == {ANSWER} and trainer.stats["objective/scores"] == [1.5]
