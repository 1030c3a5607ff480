"""Each name that the fixes declare is renamed in turn. The run is still right, or stops and says what moved."""

import dataclasses
import sys
import warnings

import pytest
from stacks import has, needs

if not has(trl=">=0.20"):
    pytest.skip("needs a GRPOTrainer that takes images", allow_module_level=True)

from both_sides import PLANS
from renaming import declared_names, renamed

import vlfix
from vlfix._lab.steps.cases import FAULTS_OF_ONE_SAMPLE, Judged, attempted, judged, keep_only
from vlfix._lab.steps.tool_calls import tool_step_error
from vlfix._lab.verdicts import REFUSED, RIGHT
from vlfix._seams.trainers.specs import GRPO, RLOO, SPECS

HERE = {spec.name.removesuffix("Trainer"): spec for spec in SPECS if has(trl=spec.releases)}
NAMES = [(trainer, *entry) for trainer, spec in HERE.items() for entry in declared_names(spec)]
NEEDS_THE_ROUTE = PLANS["mllama"]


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
    step = attempted(plan)
    if isinstance(step, Judged):
        return step
    keep_only(fault for fault, families in FAULTS_OF_ONE_SAMPLE.items() if plan.family in families)
    return judged(plan, [step])[0]


def test_the_names_are_found():
    assert {("GRPO", None, "_generate_and_score_completions"), ("GRPO", "_calculate_rewards", "inputs")} <= set(NAMES)


@pytest.mark.parametrize(("trainer", "method", "name"), NAMES)
def test_a_renamed_name(move, trainer, method, name):
    cls = move(HERE[trainer], method, name)
    if hasattr(cls, f"{name}_v2"):  # the recorder looks for the old name, which TRL no longer calls
        cls = type(cls.__name__, (cls,), {name: None})
    found = outcome(dataclasses.replace(NEEDS_THE_ROUTE, trainer=trainer, subclass=lambda _: cls))
    assert found.verdict == RIGHT or (found.verdict == REFUSED and name in found.detail), found


@needs(trl=">=1.1")
def test_a_method_for_tools_is_missed_only_by_a_run_with_tools(move, monkeypatch):
    monkeypatch.setattr("trl.GRPOTrainer", move(GRPO, None, "_tool_call_loop"))
    assert "failed" not in {fault.state for fault in vlfix.status()}
    with pytest.raises(ValueError, match=r"vlfix: .*_tool_call_loop is gone.*skip="):
        tool_step_error("qwen2_5_vl", "s w")
    assert outcome(NEEDS_THE_ROUTE).verdict == RIGHT


@needs(trl=">=0.24")
def test_a_move_in_one_trainer_leaves_the_others_patched(move):
    move(RLOO, None, "_generate_and_score_completions")
    assert "failed" not in {fault.state for fault in vlfix.status()}
    assert outcome(NEEDS_THE_ROUTE).verdict == RIGHT
