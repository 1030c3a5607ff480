import pytest
from stacks import has, slow_before_5

pytest.importorskip("trl")

import vlfix
from matrix.benchmarks.alarms import DTYPES, healthy_run
from matrix.benchmarks.learning import reward_curve
from matrix.on_device import runs


def test_a_task_that_needs_the_image_after_the_first_token():
    if has(trl=">=0.20,<0.22"):
        assert sum(reward_curve(30)[-10:]) / 10 < 0.6
    vlfix.apply()
    assert sum(reward_curve(30)[-10:]) / 10 > 0.9


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3"])
@slow_before_5
def test_verify_raises_no_false_alarm(patched, family, dtype):
    verification, _ = healthy_run(family, dtype, seed=0)
    verdicts = {check.name: check.verdict for check in verification.checks if check.name != "reference"}
    assert (verdicts.pop("labels"), verdicts.pop("loss")) == ("not checked",) * 2  # GRPO has no labels
    assert set(verdicts.values()) == {"passed"}
    assert verification["reference"].verdict != "warning"


def test_the_gpu_run_works_on_the_cpu(patched):
    assert runs.verified("sdpa") < 0.2
