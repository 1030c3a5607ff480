"""`verify` stops faults that no patch knows, in each kind of trainer."""

import pytest
import torch
from stacks import has

if not has(trl=">=0.24"):
    pytest.skip("needs an SFTTrainer that takes images", allow_module_level=True)

from any_trainer import trained, verified, with_verdict
from planted import FAULTS, ONLINE, planted, restore_the_kernels

import vlfix

ONLY_WARNS = "another_prompt_in_the_loss"  # context distillation does the same on purpose
# `make test` plants each fault in one of its trainers, in turn.
CASES = [
    pytest.param(name, kind, marks=[] if kind == kinds[number % len(kinds)] else [pytest.mark.slow])
    for number, (name, (_, _, kinds, _)) in enumerate(FAULTS.items())
    for kind in kinds
    if name != ONLY_WARNS
]


@pytest.fixture(autouse=True)
def stock_kernels():
    yield
    restore_the_kernels()


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_planted_fault_is_stopped_before_a_weight_changes(patched, name, kind):
    trainer = planted(name, kind)
    before = [weight.clone() for weight in trainer.model.parameters()]
    vlfix.verify(trainer)
    with pytest.raises(vlfix.VerificationError) as error:
        trained(trainer)
    assert with_verdict(error.value, "failed") & {FAULTS[name][1], *["rollout"] * (kind in ONLINE)}
    assert all(map(torch.equal, before, trainer.model.parameters()))


def test_another_prompt_in_the_loss_warns(patched):
    verification = verified(planted(ONLY_WARNS, "fork"))
    assert with_verdict(verification, "warning") == {"rollout"} and not with_verdict(verification, "failed")
