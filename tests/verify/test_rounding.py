"""In half precision, `verify` passes a right step whose rounding is large, and still stops a wrong one."""

import pytest
from stacks import needs

pytest.importorskip("trl")

import vlfix
from vlfix._lab.steps.conditions import with_flash
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step

pytestmark = needs(transformers=">=5.27", trl=">=1.20")


def checks_of(plan, spoil=lambda _: None):
    armed = []

    def prepare(trainer):
        spoil(trainer.model)
        armed.append(vlfix.verify(trainer, on_failure="warn"))

    take_step(plan, prepare)
    return {check.name: check for check in armed[0].checks}


@pytest.mark.parametrize(
    "plan",
    [
        Plan("apertus1p5", "sw", precision="autocast"),
        with_flash(Plan("qwen3_omni_moe_thinker", "sw", precision="autocast", is_lora=True)),
        Plan("unlimited_ocr", "sw", precision="bf16", is_lora=True, is_reentrant=True),
    ],
    ids=["image codes", "experts", "attention kernel"],
)
def test_rounding_that_tips_a_choice_passes(patched, plan):
    checks = checks_of(plan)
    assert (checks["rollout"].verdict, checks["gradients"].verdict) == ("passed", "passed")


def negate_the_cached_steps(model):
    model.get_input_embeddings().register_forward_hook(lambda _, __, out: -out if out.shape[1] == 1 else out)


@pytest.mark.filterwarnings("ignore")
def test_a_mixture_whose_rollout_is_wrong_fails(patched):
    assert (
        checks_of(Plan("qwen3_vl_moe", "sw", precision="autocast"), negate_the_cached_steps)["rollout"].verdict
        == "failed"
    )
