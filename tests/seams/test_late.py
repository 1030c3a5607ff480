"""`apply()` after things were built, and other people's wrappers before and after it."""

import gc
import types

import pytest
import torch
from stacks import has, needs

import vlfix
from vlfix._engine.wrappers import beneath_opaque_wrappers
from vlfix._lab.case import TOLERANCE, gap
from vlfix._lab.families import present
from vlfix._lab.models import build

if has(trl=">=0.20"):
    import trl

    from vlfix._lab.steps.alone import checked_reference
    from vlfix._lab.steps.judge import compare, judge
    from vlfix._lab.steps.plan import Plan
    from vlfix._lab.steps.recorded import take_step

SCORING = "_get_per_token_logps_and_entropies"


def frequencies(model):
    return torch.cat([value.flatten() for name, value in model.named_buffers() if name.endswith("inv_freq")])


@pytest.mark.parametrize("family", present("qwen2_vl", "llava", "gemma3"))
@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32]], ids=str)
def test_a_cast_before_apply(family, dtypes):
    model = build(family)
    exact = frequencies(model)
    for dtype in dtypes:
        model.to(dtype)
    assert gap(frequencies(model), exact) > 0
    vlfix.apply(strict=True)
    assert frequencies(model).equal(exact)


def test_frequencies_that_the_user_set_stay():
    model = build("llava")
    for name, value in model.named_buffers():
        value.mul_(0.37 if name.endswith("inv_freq") else 1)
    before = frequencies(model.to(torch.bfloat16))
    vlfix.apply(strict=True)
    assert frequencies(model).equal(before)


@needs(trl=">=0.20")
@pytest.mark.parametrize("family", present("gemma3", "llava_onevision", "cohere2_vision"))
@pytest.mark.parametrize("is_hidden", [False, True])
def test_apply_between_the_constructor_and_train(family, is_hidden):
    def late(_):
        if is_hidden:  # as a colocated vLLM leaves it
            gc.freeze()
        vlfix.apply(strict=True)

    plan = Plan(family, ["s", "w"], has_reference=True)
    assert compare(plan, take_step(plan, late), checked_reference(plan)).worst < TOLERANCE


def wrappers_of(stock):
    table, holder, script = {"stock": stock}, types.SimpleNamespace(stock=stock), {"stock": stock}
    exec("def timed(*args, **kwargs): return stock(*args, **kwargs)", script)
    return {
        "closure": lambda *args, **kwargs: stock(*args, **kwargs),
        "global": script["timed"],
        "default": lambda self, model, *args, own=stock, **kwargs: own(self, model, *args, **kwargs),
        "table": lambda *args, **kwargs: table["stock"](*args, **kwargs),
        "attribute": lambda trainer, *args, **kwargs: holder.stock(trainer, *args, **kwargs),
        "two deep": lambda *args, **kwargs: script["timed"](*args, **kwargs),
    }


@pytest.mark.parametrize("how", wrappers_of(None))
def test_the_method_is_found_beneath_a_wrapper(how):
    def method(self, model, ids): ...

    assert beneath_opaque_wrappers(wrappers_of(method)[how], object, "method") is method


def test_a_replacement_with_other_parameters_is_no_wrapper():
    def method(self, model, ids): ...

    def replacement(self, batch, *args):
        return method(self, *batch)

    assert beneath_opaque_wrappers(replacement, object, "method") is replacement


@needs(trl=">=0.20")
@pytest.mark.parametrize("is_before", [True, False])
def test_a_bare_wrapper_on_the_scoring_method(monkeypatch, is_before):
    if not is_before:
        vlfix.apply(strict=True)
    monkeypatch.setattr(trl.GRPOTrainer, SCORING, wrappers_of(getattr(trl.GRPOTrainer, SCORING))["global"])
    if is_before:
        vlfix.apply(strict=True)
    assert judge(Plan("gemma3", ["s", "w"])).worst < TOLERANCE
    assert not [fault.id for fault in vlfix.status() if fault.state in ("failed", "displaced")]
    for undo in (vlfix.undo, monkeypatch.undo)[:: 1 if is_before else -1]:
        undo()


@needs(trl=">=0.20")
def test_train_binds_displaced_fixes_again():
    stock = vars(trl.GRPOTrainer)[SCORING]
    vlfix.apply(strict=True)
    setattr(trl.GRPOTrainer, SCORING, stock)
    assert "displaced" in {fault.state for fault in vlfix.status()}
    assert judge(Plan("gemma3", ["s", "w"])).worst < TOLERANCE
    assert "displaced" not in {fault.state for fault in vlfix.status()}
