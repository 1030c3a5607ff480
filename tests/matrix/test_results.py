"""The matrix's results govern the registry."""

import copy
import functools
import re
import shutil

import pytest

from matrix import audit, between, census, headline, provenance, publish, releases, results, sample
from matrix.between import audit as between_audit
from matrix.stacks import Stack, release
from vlfix._engine import registry, stack
from vlfix._lab.verdicts import BAD, NOT_RUN, REFUSED, WRONG

RECORDS = {stack: results.load(stack) for stack in releases.listed()}
FINGERPRINT = provenance.fingerprint()
STACK = Stack.parse("4.53.2+0.20.0")


def test_the_results_and_the_ranges_agree():
    assert audit.problems(RECORDS) == []


@pytest.mark.parametrize("stack", census.STACKS, ids=str)
def test_the_census_has_no_silent_error_and_no_harm(stack):
    assert census.load(stack) and census.problems(stack, census.load(stack)) == []


def test_every_minor_release_gives_the_same_answers():
    found = between.load()
    assert list(found) == list(map(str, between.listed())) and between_audit.problems(found) == []
    minors = {release(stack.transformers)[:2] for stack in RECORDS if release(stack.transformers) >= (4, 49)}
    assert minors == {release(stack.transformers)[:2] for stack in between.listed()}


@pytest.mark.parametrize("error", [0.01, float("nan")])
@pytest.mark.parametrize("figure", ["gradient", "load adapter"])
def test_one_release_that_differs_is_noticed(figure, error):
    found = between.load()
    found[stack := list(found)[20]]["gemma3"]["patched"][figure][1] += error
    assert [problem.startswith(f"{stack}: gemma3, {figure}") for problem in between_audit.problems(found)] == [True]


def test_verify_stops_nineteen_in_twenty_of_the_census_runs_that_are_silently_wrong():
    entries = [entry for stack in census.STACKS for entry in census.load(stack).values()]
    wrong = [case for entry in entries for case in entry.get("cases", {}).values() if case["stock"] == WRONG]
    assert sum(bool(case["verify"]["stock"]) for case in wrong) >= 0.95 * len(wrong) > 0


def test_the_headline_counts_only_what_a_stock_run_can_meet():
    met = headline.reachable(STACK, RECORDS[STACK])
    assert met["sampling-defaults"] and not met["sampled-markers"]
    apart = {"packed-samples", "prompt-truncation", "frozen-tower", "shared-prompt"}
    assert all(RECORDS[STACK]["faults"][name]["stock"]["verdict"] in BAD for name in apart)
    assert apart.isdisjoint(met)
    before_images = Stack.parse("4.49.0+0.15.2")
    assert headline.reachable(before_images, RECORDS[before_images]) == {}


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_cell_that_did_not_run_is_no_pass(is_recorded):
    def counts(records):
        found = re.search(r"([\d,]+) are right with vlfix, 0 are wrong, and ([\d,]+) have", headline.summary(records))
        return [int(count.replace(",", "")) for count in found.groups()]

    records = copy.deepcopy(RECORDS)
    cell = records[STACK]["faults"].pop("packed-samples")
    if is_recorded:
        records[STACK]["faults"]["packed-samples"] = cell | {"patched": {"verdict": NOT_RUN}}
    right, not_run = counts(RECORDS)
    assert counts(records) == [right - 1, not_run + 1]


def test_any_edit_of_the_library_changes_its_fingerprint(tmp_path):
    for folder in ("vlfix", "patches"):
        shutil.copytree(provenance.ROOT / folder, tmp_path / folder, symlinks=True)
    assert provenance.fingerprint.__wrapped__(tmp_path) == provenance.fingerprint()
    with open(tmp_path / "patches/runs/tied_head.py", "a") as file:
        file.write("FAULT = None\n")
    assert provenance.fingerprint.__wrapped__(tmp_path) != provenance.fingerprint()


def test_results_of_earlier_code_fail_the_check_and_the_docs_say_so(monkeypatch, capsys):
    for module in (results, census):
        monkeypatch.setattr(module, "load", functools.partial(as_made_by_this_code, module.load))
    compared = {s: {n: own | {"code": FINGERPRINT} for n, own in each.items()} for s, each in between.load().items()}
    monkeypatch.setattr(between, "load", lambda: compared)
    assert publish.check() == 0
    current = publish.pages()
    monkeypatch.setattr(provenance, "fingerprint", lambda: "after an edit")
    assert publish.check() == 1 and "`make census` is due on 5 stacks" in capsys.readouterr().out
    changed = {path.name for path, text in publish.pages().items() if text != current[path]}
    assert changed >= {"README.md", "compatibility.md"}


def as_made_by_this_code(load, stack, code=FINGERPRINT):
    record = load(stack)
    return (
        record | {"code": code} if "commit" in record else {name: own | {"code": code} for name, own in record.items()}
    )


def test_the_census_notices_a_refusal_that_is_no_known_limit():
    entries = copy.deepcopy(census.load(census.STACKS[0]))
    refusal = {"patched": REFUSED, "patched detail": "ValueError: vlfix: any words"}
    entries["llava"]["cases"]["a text-only row"] |= refusal
    assert ["no known limit" in problem for problem in census.problems(census.STACKS[0], entries)] == [True]


def test_the_sample_shows_every_fault():
    shown = {name: stack for stack, names in sample.covering().items() for name in names}
    assert shown.keys() == {fault.id for fault in registry.faults()}, "run `make matrix` on a stack that has the rest"
    assert all(RECORDS[stack]["faults"][name]["stock"]["verdict"] in BAD for name, stack in shown.items())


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


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_the_audit_notices_another_answer(error):
    records = copy.deepcopy(RECORDS)
    records[STACK]["answers"]["llava"]["patched"][1] += error
    assert audit.problems(records) == [f"{STACK}: llava gives another answer after patching"]
