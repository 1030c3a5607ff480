"""What every fault's record must hold, on any stack."""

import enum
import importlib
import inspect
import re

import pytest

from vlfix._engine import registry
from vlfix._engine.records import PHASES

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


def test_every_place_has_a_name():
    places = [target.place for fault in FAULTS for fix in fault.fixes for target in fix.targets()]
    assert {place for place in places if not isinstance(place, enum.IntEnum)} == {0}
