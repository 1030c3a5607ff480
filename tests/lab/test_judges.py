"""Each judge fails on a planted fault, and the census's record still describes the present code."""

import math
import re

import pytest
import torch
from sampling import sampled
from stacks import VERSIONS, needs

from vlfix._lab.verdicts import NOT_RUN, WRONG
from vlfix._seams import places

pytest.importorskip("trl")

from matrix import census
from matrix.census.cell import examine
from matrix.stacks import Stack
from vlfix._engine import registry
from vlfix._engine.records import EachClass, Fault
from vlfix._lab import doctor
from vlfix._lab.case import Case, gap, relative_gap
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import CASES
from vlfix._seams.trainers.media_route import media_route

pytestmark = needs(trl=">=0.20")
STACK = Stack(VERSIONS["transformers"], VERSIONS["trl"])


def at_the_projector(edit):
    return [EachClass("forward", where=lambda cls: cls.__name__ == "LlavaMultiModalProjector", after=edit)]


def refuse(*_):
    raise ValueError("vlfix: not today")


PLANTED = {
    "moves the model": (at_the_projector(lambda _, output: output * 1.5), "silently wrong after patching"),
    "cuts a gradient": (at_the_projector(lambda _, output: output.detach()), "silently wrong after patching"),
    "refuses": (at_the_projector(refuse), "right on stock, and differs|no known limit"),
    "issues tickets": (
        media_route(lambda _: True, place=places.Rollout.IMAGE_OPTIONS),
        "replaces the pixels in its batch",
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_the_census_fails_on_a_harmful_fix(name, monkeypatch):
    fixes, complaint = PLANTED[name]
    texts = dict.fromkeys(("trigger", "effect", "remedy"), "")
    faults = (*registry.faults(), Fault(id="planted", kind="wrong", affects={"trl": ">=0.20"}, fixes=fixes, **texts))
    monkeypatch.setattr(registry, "faults", lambda: faults)
    if name == "issues tickets" and STACK.trl == "0.20.0":
        pytest.skip("no step of this stack is right on stock")
    with doctor.test_bench():
        entry = examine("llava", ["one image"])
    (problem,) = census.problems(STACK, {"llava": entry})
    assert re.search(complaint, problem), entry


@pytest.mark.parametrize("distance", [gap, relative_gap, lambda found, right: gradient_gap({0: found}, {0: right})])
def test_a_nan_is_the_worst_result_wherever_it_comes(distance):
    right = torch.ones(3)
    gaps = [distance(found, right) for found in (right, right * math.nan, right)]
    outcome = doctor.measure(Case("nan", lambda: max(gaps)))
    assert outcome.verdict == WRONG and doctor.worst([doctor.Outcome(WRONG, 9.0), outcome]) is outcome


def test_a_gradient_that_the_reference_lacks_is_wrong():
    assert gradient_gap({"used": torch.ones(3), "unused": torch.ones(3)}, {"used": torch.ones(3)}) > 1


RECORDED = {family: entry for family, entry in census.load(STACK).items() if "cases" in entry}
# The census's own environment also has timm and scipy.
REPLAYED = [(family, name) for family in RECORDED for name in CASES if family not in census.NEED_MORE_PACKAGES]


@pytest.mark.parametrize(("family", "name"), [case for case in sampled(REPLAYED, 4) if not case.marks])
def test_a_sample_of_the_census_gives_its_recorded_verdicts(family, name):
    with doctor.test_bench():
        entry = examine(family, [name])
    found = entry["cases"][name] if "cases" in entry else dict.fromkeys(("stock", "patched"), NOT_RUN)
    for field in ("stock", "patched", "same bits", "same batch"):
        assert found.get(field) == RECORDED[family]["cases"][name].get(field), "run `make census`"
