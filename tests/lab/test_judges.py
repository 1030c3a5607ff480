"""Each judge fails on a planted fault, and the census's record still describes the present code."""

import math

import pytest
import torch
from sampling import sampled
from stacks import VERSIONS, needs

from vlfix._lab.verdicts import WRONG
from vlfix._seams import places

pytest.importorskip("trl")

from matrix import audit, store
from matrix.cells import PATCHED, Task
from matrix.kinds import STEPS, probes, steps
from matrix.stacks import Stack
from matrix.worker import stamped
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
    "moves the model": (at_the_projector(lambda _, output: output * 1.5), "has the verdict silently wrong"),
    "cuts a gradient": (at_the_projector(lambda _, output: output.detach()), "has the verdict silently wrong"),
    "refuses": (at_the_projector(refuse), "has the verdict refused"),
    "issues tickets": (
        media_route(lambda _: True, place=places.AtRollout.IMAGE_OPTIONS),
        "replaces the pixels in its batch",
    ),
}


def plant(monkeypatch, name):
    texts = dict.fromkeys(("trigger", "effect", "remedy"), "")
    planted = Fault(id="planted", kind="wrong", affects={"trl": ">=0.20"}, fixes=PLANTED[name][0], **texts)
    faults = (*registry.faults(), planted)
    monkeypatch.setattr(registry, "faults", lambda: faults)


def problems(task, cells):
    return list(audit.of_the_cells(STACK, {cell.key: cell for cell in stamped(task, list(cells))}))


@needs(trl=">=0.24")  # no step of the older stacks is right on stock
@pytest.mark.parametrize("name", PLANTED)
def test_the_census_fails_on_a_harmful_fix(name, monkeypatch):
    plant(monkeypatch, name)
    with doctor.test_bench():
        (problem,) = problems(Task(STEPS, "llava"), steps.plain_cells("llava", ["one image"]))
    assert PLANTED[name][1] in problem


def test_a_probe_fails_beside_a_harmful_fix(monkeypatch):
    task = Task("probes", "reentrant-gradients")
    with doctor.test_bench():
        assert problems(task, probes.cells(task.subject, task.sides)) == []
        plant(monkeypatch, "refuses")
        (problem,) = problems(task, probes.cells(task.subject, task.sides))
    assert "not today" in problem


@pytest.mark.parametrize("distance", [gap, relative_gap, lambda found, right: gradient_gap({0: found}, {0: right})])
def test_a_nan_is_the_worst_result_wherever_it_comes(distance):
    right = torch.ones(3)
    gaps = [distance(found, right) for found in (right, right * math.nan, right)]
    outcome = doctor.measure(Case("nan", lambda: max(gaps)))
    assert outcome.verdict == WRONG and doctor.worst([doctor.Outcome(WRONG, 9.0), outcome]) is outcome


def test_a_gradient_that_the_reference_lacks_is_wrong():
    assert gradient_gap({"used": torch.ones(3), "unused": torch.ones(3)}, {"used": torch.ones(3)}) > 1


RECORDED = store.load(STACK)
WITH_TIMM = ("fast_vlm", "gemma3n", "perception_lm")  # only the census's own environment has it
BUILT = [cell.subject for cell in store.of_kind(RECORDED, STEPS, PATCHED) if cell.case == "GRPO: one image"]
REPLAYED = [(family, name) for family in BUILT for name in CASES if family not in WITH_TIMM]


@pytest.mark.parametrize(("family", "name"), [case for case in sampled(REPLAYED, 4) if not case.marks])
def test_a_sample_of_the_census_gives_its_recorded_verdicts(family, name):
    with doctor.test_bench():
        cells = stamped(Task(STEPS, family), steps.plain_cells(family, [name]))
    assert [cell.verdict for cell in cells] == [RECORDED[cell.key].verdict for cell in cells], "run `make evidence`"
