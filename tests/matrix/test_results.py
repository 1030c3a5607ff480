"""The matrix's results govern the registry."""

import copy
import re

import pytest

from matrix import audit, census, headline, publish, releases, results, sample
from matrix.stacks import Stack, release
from vlfix._engine import registry, stack

RECORDS = {stack: results.load(stack) for stack in releases.listed()}
STACK = Stack.parse("4.53.2+0.20.0")


def test_the_results_and_the_ranges_agree():
    assert audit.problems(RECORDS) == []


@pytest.mark.parametrize("stack", census.STACKS, ids=str)
def test_the_census_has_no_silent_error_and_no_harm(stack):
    assert census.load(stack) and census.problems(stack) == []


def test_verify_stops_nineteen_in_twenty_of_the_census_runs_that_are_silently_wrong():
    entries = [entry for stack in census.STACKS for entry in census.load(stack).values()]
    wrong = [case for entry in entries for case in entry.get("cases", {}).values() if case["stock"] == census.WRONG]
    assert sum(bool(case["verify"]["stock"]) for case in wrong) >= 0.95 * len(wrong) > 0


def test_the_headline_counts_only_what_a_stock_run_can_meet():
    met = headline.reachable(STACK, RECORDS[STACK])
    assert met["sampling-defaults"] and not met["sampled-markers"]
    apart = {"packed-samples", "prompt-truncation", "frozen-tower", "shared-prompt"}
    assert all(RECORDS[STACK]["faults"][name]["stock"]["verdict"] in audit.BAD for name in apart)
    assert apart.isdisjoint(met)
    before_pictures = Stack.parse("4.49.0+0.15.2")
    assert headline.reachable(before_pictures, RECORDS[before_pictures]) == {}


def test_each_result_names_its_commit():
    assert [str(stack) for stack, record in RECORDS.items() if not re.match("[0-9a-f]{7}", record["commit"])] == []


def test_the_sample_shows_every_fault():
    shown = {name: stack for stack, names in sample.covering().items() for name in names}
    assert shown.keys() == {fault.id for fault in registry.faults()}, "run `make matrix` on a stack that has the rest"
    assert all(RECORDS[stack]["faults"][name]["stock"]["verdict"] in audit.BAD for name, stack in shown.items())


def test_the_generated_docs_are_current():
    assert [path.name for path, text in publish.pages().items() if path.read_text() != text] == [], "run `make docs`"


def test_the_tested_bounds_are_the_matrix_bounds():
    for package, (oldest, newest) in stack.TESTED.items():
        versions = sorted(filter(None, (stack.versions[package] for stack in RECORDS)), key=release)
        assert newest == versions[-1] and oldest in versions


@pytest.mark.parametrize(
    ("fault", "side", "verdict", "complaint"),
    [
        ("packed-samples", "patched", "silently wrong", "wrong after patching"),
        ("patch-positions", "stock", "crash", "outside its range"),
    ],
)
def test_the_audit_notices(fault, side, verdict, complaint):
    records = copy.deepcopy(RECORDS)
    records[STACK]["faults"][fault][side] = {"verdict": verdict}
    assert [complaint in problem for problem in audit.problems(records)] == [True]


def test_the_audit_notices_a_fault_that_no_stack_shows():
    records = copy.deepcopy(RECORDS)
    for record in audit.usable(records).values():
        record["faults"]["sliding-cache"]["stock"] = {"verdict": "ok"}
    assert audit.problems(records) == ["sliding-cache shows on no stack"]


def test_the_audit_notices_another_answer():
    records = copy.deepcopy(RECORDS)
    records[STACK]["answers"]["llava"]["patched"][0] += 0.01
    assert audit.problems(records) == [f"{STACK}: llava gives another answer after patching"]
