import pytest

pytest.importorskip("trl")

import torch
from stacks import needs

import vlfix
from vlfix._engine import disabled
from vlfix._lab.case import relative_gap
from vlfix._lab.models import build
from vlfix._lab.steps.written import WrittenStep


@needs(trl=">=0.20")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_the_speed_ups_give_the_same_step(family):
    def step(speedups):
        vlfix.apply(strict=True, speedups=speedups)
        model = build(family, "flash_attention_2")
        taken = WrittenStep(family, model=model, gradient_checkpointing=True, loss_type="grpo").run()
        return taken.gradients[0], torch.cat(list(taken.seen.rollout.values()))

    assert max(map(relative_gap, *map(step, (False, True)))) < 1e-5 and disabled.reasons == {}
