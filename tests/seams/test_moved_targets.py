"""Each name that the fixes declare is renamed in turn. The run is still right, or ends and says what moved."""

import dataclasses
import sys
import warnings

import pytest
from sampling import sampled
from stacks import has, needs

if not has(trl=">=0.20"):
    pytest.skip("needs a GRPOTrainer that takes images", allow_module_level=True)

from any_trainer import trained, trainer_of
from PIL import Image
from renaming import declared_names, renamed

import vlfix
from vlfix._engine import stack
from vlfix._lab.families import present
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.cases import FAULTS_OF_ONE_SAMPLE, Judged, ended_by, judged, keep_only
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.tool_calls import tool_step_error
from vlfix._lab.verdicts import CRASH, REFUSED, RIGHT
from vlfix._seams.trainers.specs import GRPO, RLOO, SPECS

HERE = {spec.name.removesuffix("Trainer"): spec for spec in SPECS if spec.is_online and has(trl=spec.releases)}
NAMES = [(trainer, *entry) for trainer, spec in HERE.items() for entry in declared_names(spec)]
NEEDS_THE_ROUTE = Plan(*present("gemma4", "gemma3")[:1], ["s", "w"])
"""It is silently wrong on stock."""


@pytest.fixture
def move(monkeypatch):
    def in_trl(spec, method, name):
        getattr(sys.modules["trl"], spec.name, None)  # the package keeps the first class that it finds, for later tests
        cls = renamed(spec, method, name)
        monkeypatch.setattr(sys.modules[spec.module], spec.name, cls)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", vlfix.VlfixWarning)
            vlfix.apply(speedups=True)
        assert len([each for each in caught if name in str(each.message)]) == 1, [str(w.message) for w in caught]
        return cls

    return in_trl


def outcome(plan):
    try:
        step = take_step(plan)
    except Exception as error:
        return Judged(ended_by(error).verdict, str(error))
    keep_only(fault for fault, families in FAULTS_OF_ONE_SAMPLE.items() if plan.family in families)
    return judged(plan, [step])[0]


def test_the_names_are_found():
    assert {("GRPO", None, "_generate_and_score_completions"), ("GRPO", "_calculate_rewards", "inputs")} <= set(NAMES)


@pytest.mark.parametrize(("trainer", "method", "name"), sampled(NAMES, 24))
def test_a_renamed_name(move, trainer, method, name):
    cls = move(HERE[trainer], method, name)
    if hasattr(cls, f"{name}_v2"):  # the recorder looks for the old name, which TRL no longer calls
        by_the_old_name = {f"{name}_v2": lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)}
        cls = type(cls.__name__, (cls,), {name: getattr(cls, f"{name}_v2")} | by_the_old_name)
    found = outcome(plan := dataclasses.replace(NEEDS_THE_ROUTE, trainer=trainer, subclass=lambda _: cls))
    assert found.verdict == RIGHT or (found.verdict in (REFUSED, CRASH) and name in found.detail), found
    if found.verdict == CRASH:
        vlfix.undo()
        stock = outcome(plan)
        assert stock.verdict == CRASH and found.detail.endswith(stock.detail), "the crash is not stock's own"


@needs(trl=">=1.1")
def test_a_method_for_tools_is_missed_only_by_a_run_with_tools(move, monkeypatch, capsys):
    monkeypatch.setattr("trl.GRPOTrainer", move(GRPO, None, "_tool_call_loop"))
    assert "failed" not in {fault.state for fault in vlfix.status()}
    assert trained(trainer_of("GRPO")).state.global_step == 1 and "the first step" not in capsys.readouterr().err
    assert tool_step_error("qwen2_5_vl", "s w") < 1e-3 and "the first step" in capsys.readouterr().err


@needs(trl=">=0.24")
def test_a_move_in_one_trainer_leaves_the_others_patched(move):
    move(RLOO, None, "_generate_and_score_completions")
    assert "failed" not in {fault.state for fault in vlfix.status()}
    assert outcome(NEEDS_THE_ROUTE).verdict == RIGHT


@needs(trl=">=0.24")
def test_strict_refuses_only_the_trainer_that_is_used(monkeypatch):
    cls = renamed(GRPO, None, "_calculate_rewards")
    monkeypatch.setattr(sys.modules[GRPO.module], GRPO.name, cls)
    monkeypatch.setattr("trl.GRPOTrainer", cls)
    vlfix.apply(strict=True)
    for _ in range(2):
        assert trained(trainer_of("SFT")).state.global_step == 1
        with pytest.raises(vlfix.PatchError, match="_calculate_rewards is gone"):
            trained(trainer_of("GRPO"))


@needs(trl=">=1.21")
def test_an_image_that_a_lost_fix_would_mend_stops_the_run(move, monkeypatch):
    """`verify` cannot see that fault, since all its passes get the same image."""
    monkeypatch.setattr("trl.GRPOTrainer", move(GRPO, None, "_calculate_rewards"))
    assert trained(trainer_of("GRPO")).state.global_step == 1
    trainer = trainer_of("GRPO")
    trainer.train_dataset = trainer.train_dataset.map(lambda _: {"image": Image.new("RGBA", (64, 64))})
    with pytest.raises(ValueError, match=r"_calculate_rewards is gone.*image-loading.*skip=\['image-loading'\]"):
        trained(trainer)
    assert trainer.state.global_step == 0


@needs(trl=">=1.21")
def test_a_crash_of_the_first_step_keeps_its_type_and_names_what_moved(move):
    cls = move(GRPO, None, "_get_image_inputs")
    with pytest.raises(TypeError, match=r"(?s)^vlfix: .*_get_image_inputs is gone.*first step failed: PaliGemma"):
        take_step(Plan("paligemma", ["s", "w"], subclass=lambda _: cls))


@needs(trl=">=1.21")
def test_a_silent_fault_that_nothing_can_show_stops_the_run_unchecked(monkeypatch):
    model = tiny("mllama")[0]
    monkeypatch.delattr("transformers.models.mllama.modeling_mllama.MllamaVisionEncoder")
    vlfix.apply()
    assert trained(trainer_of("plain")).state.global_step == 1
    with pytest.raises(ValueError, match=r"MllamaVisionEncoder is gone.*No check can show.*tower-features"):
        trained(trainer_of("plain", model=model))


@needs(trl=">=0.20,<1.21")
def test_a_name_that_a_fix_looks_for_in_trls_code_is_declared(monkeypatch):
    rollout = "_generate_and_score_completions"
    code = getattr(sys.modules[GRPO.module].GRPOTrainer, rollout).__code__
    fields = {
        field: tuple("pixels" if name == "pixel_values" else name for name in getattr(code, field))
        for field in ("co_consts", "co_varnames")
    }
    monkeypatch.setattr(getattr(sys.modules[GRPO.module].GRPOTrainer, rollout), "__code__", code.replace(**fields))
    with pytest.warns(vlfix.VlfixWarning, match=f"{rollout} no longer uses pixel_values"):
        assert vlfix.apply()["dropped-inputs"].state == "failed"


@needs(transformers=">=5.27", trl=">=1.21")
def test_a_selector_that_misses_in_another_family_has_the_run_verified(monkeypatch, capsys):
    """On a newer release it may miss in this family too, and nothing else would show that."""
    monkeypatch.setitem(stack.TESTED, "transformers", ("4.45.0", "5.0.0"))
    monkeypatch.delattr("transformers.models.llama4.modeling_llama4.Llama4TextAttention")
    with pytest.warns(vlfix.VlfixWarning, match=r"Llama4TextAttention\.forward is gone"):
        vlfix.apply()
    assert trained(trainer_of("plain")).state.global_step == 1 and "the first step" in capsys.readouterr().err
