"""What every fault's record must hold, on any stack."""

import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

from vlfix._engine import registry
from vlfix._engine.records import PHASES
from vlfix._engine.releases import matches
from vlfix._verify.verdicts import FAULTS_SEEN

FAULTS = registry.faults()


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.id)
def test_a_fault_is_one_module_beside_its_probe(fault):
    module = registry.modules()[fault.id]
    assert importlib.import_module(module).FAULT is fault and importlib.util.find_spec(f"{module}_probe")
    assert all(text.endswith(".") for text in (fault.trigger, fault.effect, fault.remedy))
    assert set(fault.requires) <= registry.modules().keys() - {fault.id}


def test_no_two_fixes_leave_their_order_to_chance():
    places = {}
    for fix in [target for fault in FAULTS for each in fault.fixes for target in each.targets()]:
        method = getattr(fix, "method", None) or re.split("[.:]", fix.target)[-1]
        for phase in [phase for phase in PHASES if getattr(fix, phase)]:
            places.setdefault((method, phase, repr(fix.place)), set()).add(inspect.unwrap(getattr(fix, phase)))
    modules = {place: {function.__module__ for function in functions} for place, functions in places.items()}
    assert {place: names for place, names in modules.items() if len(names) > 1} == {}


def test_a_moved_target_stops_unchecked_only_runs_that_its_fault_singles_out():
    """Any other silent fault that the next release may have needs a check of `verify`, or evidence of its own."""
    silent = [fault for fault in FAULTS if fault.kind == "wrong" and not fault.feature]
    lasting = [fault for fault in silent if matches(fault.affects, dict.fromkeys(fault.affects, "999.0"))]
    unseen = {fault.id for fault in lasting if fault.id not in FAULTS_SEEN and not fault.evidence}
    assert unseen == {"head-scale", "tied-head", "tower-features", "older-adapters"}  # the last one patches PEFT


def test_a_fault_that_no_ordinary_run_meets_names_its_setting():
    unusual = [fault for fault in FAULTS if not fault.stock_runs and fault.kind != "speed-up"]
    assert [fault.id for fault in unusual if not fault.setting and not fault.feature] == []


def test_every_place_has_a_name():
    places = [target.place for fault in FAULTS for fix in fault.fixes for target in fix.targets()]
    assert {place for place in places if not isinstance(place, enum.IntEnum)} == {0}


def test_the_engine_imports_nothing_above_it_even_for_types():
    """import-linter leaves out the imports under TYPE_CHECKING."""
    sources = [path.read_text() for path in Path(registry.__file__).parent.glob("*.py")]
    found = {
        name for text in sources for name in re.findall(r"(?m)^\s*(?:from|import) vlfix(?:\.| import )(\w+)", text)
    }
    assert found == {"_engine", "_settings"}
