import copy
import functools

import pytest
import torch

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.families import MAIN, present
from vlfix._lab.models import as_if_with_adapters, backward, build, enable_checkpointing, in_tower, logits
from vlfix._lab.samples import padded, two_prompts


@pytest.mark.parametrize("family", present(*MAIN))
def test_reentrant_checkpointing_changes_no_gradient_in_full_fine_tuning(patched, family):
    batch, plain, model = padded(two_prompts(family)), build(family), build(family)
    enable_checkpointing(model, reentrant=True)
    found, right = (backward(each, logits(each, batch)[:, -3:]) for each in (model, plain))
    assert relative_gap(found, right) < 1e-5


def test_a_tensor_passed_by_keyword_to_two_layers():
    def gradient(checkpoint):
        weight = torch.tensor([2.0], requires_grad=True)
        shared, hidden = weight.exp(), torch.ones(1, requires_grad=True)
        for _ in range(2):
            hidden = checkpoint(functools.partial(torch.mul, other=shared), hidden)
        hidden.backward()
        return weight.grad

    reentrant = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        gradient(reentrant)
    vlfix.apply()
    assert gradient(reentrant).allclose(gradient(lambda layer, hidden: layer(hidden)))


def test_a_tower_that_thaws_later_gets_its_gradient():
    """With reentrant-gradients off, only the tower's own hook can bring it in. A copy must watch its own weights."""
    vlfix.apply(only=["frozen-tower"])
    family = present("idefics3", "idefics2")[0]
    frozen = build(family).requires_grad_(False)
    enable_checkpointing(as_if_with_adapters(frozen), reentrant=True)
    model = copy.deepcopy(frozen)
    weight = next(weight for name, weight in model.named_parameters() if in_tower(name) and "layers.0.mlp" in name)
    weight.requires_grad_()
    assert backward(model, logits(model, padded(two_prompts(family)))).any()
