"""The stored evidence passes, and the audit fails on each way in which it could be wrong, missing or stale."""

import collections
import functools
import re
import shutil
from dataclasses import replace

import pytest

from matrix import audit, evidence, pages, plan, provenance, releases, sample, stacks, store
from matrix.cells import PATCHED, STOCK, Cell, Key, Task
from matrix.kinds import PROBES, RUNS, SETUP, STEPS, WEIGHTS
from matrix.pages import headline
from matrix.stacks import NEWEST, Stack, release
from vlfix._engine import registry, stack
from vlfix._lab.verdicts import BAD, CRASH, HARMED, NOT_RUN, REFUSED, RIGHT, WRONG

STORED = plan.load()
OLDER = Stack.parse("4.53.2+0.20.0")


def _after_a_round(earlier):
    found = {each: dict(cells) for each, cells in earlier.items()}
    for each, tasks in plan.wanted(earlier).items():
        stored = {(*key[:2], key.side) for key in earlier[each]}
        for task in [task for task in tasks if (*task[:2], task.sides[-1]) not in stored]:
            for cell in [Cell("", side, RIGHT, kind=task.kind, subject=task.subject) for side in task.sides]:
                found[each].setdefault(cell.key, cell)
        counts = collections.Counter(key[:2] for key in found[each])
        for key, cell in found[each].items():
            facts = cell.facts | ({"probe": provenance.of_a_probe(key.subject)} if key.kind == PROBES else {})
            found[each][key] = replace(cell, code=provenance.fingerprint(), facts=facts, among=counts[key[:2]])
    return found


@functools.cache
def _finished():
    """The stored cells, as if the present code had made all that is wanted. Stock's new cells make new classes."""
    return _after_a_round(_after_a_round(STORED))


@pytest.fixture
def finished():
    return {each: dict(cells) for each, cells in _finished().items()}


def test_the_stored_cells_pass():
    assert audit.problems(STORED) == []


def test_the_generated_docs_are_current():
    assert [path.name for path, text in pages.pages(STORED).items() if path.read_text() != text] == [], (
        "run `make docs`"
    )


def test_the_sample_shows_every_fault():
    shown = {name: each for each, names in sample.covering().items() for name in names}
    assert shown.keys() == {fault.id for fault in registry.faults()}, "run `make evidence` for the rest"
    assert all(plan.probe(STORED[each], name, STOCK).verdict in BAD for name, each in shown.items())


def test_verify_stops_nineteen_in_twenty_of_the_census_steps_that_are_silently_wrong():
    steps = [cell for cells in STORED.values() for cell in store.of_kind(cells, STEPS, STOCK)]
    wrong = [cell for cell in steps if cell.verdict == WRONG and cell.case.startswith("GRPO")]
    assert sum("verify" in cell.facts for cell in wrong) >= 0.95 * len(wrong) > 0


def test_every_minor_release_loads_the_same_weights():
    minors = {each.order[0][:2] for each in stacks.listed() if each.order[0] >= (4, 49)}
    chosen = [each for each, tasks in plan.wanted(STORED).items() if Task(WEIGHTS, "llava") in tasks]
    assert sorted(each.order[0][:2] for each in chosen) == sorted(minors)


def test_nothing_is_due_once_all_has_run(finished):
    assert audit.gaps(finished) == [] and plan.next_round(finished) == {}


@pytest.mark.parametrize("side", [STOCK, PATCHED])
@pytest.mark.parametrize("kind", [SETUP, PROBES, STEPS, WEIGHTS, RUNS])
def test_a_missing_cell_is_due(finished, kind, side):
    where = stacks.TODAY if kind == RUNS else NEWEST
    wanted = {task[:2] for task in plan.wanted(finished)[where] if PATCHED in task.sides}
    cells = [cell for cell in store.of_kind(finished[where], kind, side) if cell.key[:2] in wanted]
    del finished[where][cells[-1].key]
    assert cells[-1].key[:2] in [task[:2] for task in plan.due(finished)[where]]


def test_an_edit_of_the_library_leaves_only_stocks_probes_standing(finished, monkeypatch):
    current = pages.pages(finished)
    monkeypatch.setattr(provenance, "fingerprint", lambda: "after an edit")
    wanted = {each: [task for task in tasks if PATCHED in task.sides] for each, tasks in plan.wanted(finished).items()}
    due = plan.next_round(finished)
    assert {each: [task[:2] for task in due[each]] for each in due} == {
        each: [task[:2] for task in tasks] for each, tasks in wanted.items()
    }
    sampled = {(stack, each.fault_id) for each in plan.classes(finished) for stack in each.to_run()[:-1]}
    on_stock = {(each, t.subject) for each in due for t in due[each] if t.kind == PROBES and STOCK in t.sides}
    assert on_stock == sampled != set()
    changed = {path.name: text for path, text in pages.pages(finished).items() if text != current[path]}
    assert "have yet to run" in changed["README.md"] and "compatibility.md" in changed


def test_an_edit_of_a_probe_makes_it_due_on_every_stack(finished, monkeypatch):
    before = provenance.of_a_probe
    monkeypatch.setattr(provenance, "of_a_probe", lambda name: "edited" if name == "hook-leak" else before(name))
    due = {each: [task[:2] for task in tasks] for each, tasks in plan.next_round(finished).items()}
    assert due == {each: [(PROBES, "hook-leak")] for each in stacks.listed()}


def test_stocks_side_of_a_new_stack_runs_first(finished, monkeypatch):
    monkeypatch.setattr(provenance, "fingerprint", lambda: "after an edit")
    first = plan.next_round(finished | {OLDER: {}})
    assert list(first) == [OLDER] and {task.sides for task in first[OLDER]} == {(STOCK,)}


def test_any_edit_of_the_library_changes_its_fingerprint(tmp_path):
    for folder in ("vlfix", "patches"):
        shutil.copytree(provenance.ROOT / folder, tmp_path / folder, symlinks=True)
    assert provenance.fingerprint.__wrapped__(tmp_path) == provenance.fingerprint()
    with open(tmp_path / "patches/runs/tied_head.py", "a") as file:
        file.write("FAULT = None\n")
    assert provenance.fingerprint.__wrapped__(tmp_path) != provenance.fingerprint()


def test_a_class_has_one_behaviour_and_each_library_samples_it_anew(monkeypatch):
    classes = plan.classes(STORED)
    for each in classes:
        cells = [plan.probe(STORED[member], each.fault_id, STOCK) for member in each.stacks]
        assert len({(cell.verdict, *cell.facts.get("harmed", ())) for cell in cells}) == 1
    drawn = [each.to_run() for each in classes]
    assert len(classes) < sum(map(len, drawn)) < sum(len(each.stacks) for each in classes) / 5
    monkeypatch.setattr(provenance, "fingerprint", lambda: "after an edit")
    assert [each.to_run() for each in classes] != drawn


def test_a_class_that_does_not_hold_is_noticed(finished):
    each = next(each for each in plan.classes(finished) if each.fault_id == "packed-samples" and len(each.stacks) > 1)
    cell = Cell("", PATCHED, NOT_RUN, kind=PROBES, subject=each.fault_id)
    finished[each.stacks[0]][cell.key] = cell
    assert any("a class of packed-samples does not hold" in problem for problem in audit.problems(finished))


def a_step(side, verdict, case="GRPO: one image", detail="an error", kind=STEPS, **facts):
    return Cell(case, side, verdict, detail, facts, kind=kind, subject="any")


@pytest.mark.parametrize(
    ("cells", "passes"),
    [
        ([a_step(STOCK, WRONG), a_step(PATCHED, REFUSED)], True),
        ([a_step(STOCK, CRASH), a_step(PATCHED, CRASH)], True),
        ([a_step(STOCK, WRONG), a_step(PATCHED, CRASH), a_step(STOCK, CRASH, "another")], True),
        ([a_step(STOCK, WRONG), a_step(PATCHED, CRASH), a_step(STOCK, CRASH, "another", "other words")], False),
        ([a_step(STOCK, WRONG), a_step(PATCHED, WRONG)], False),
        ([a_step(STOCK, RIGHT), a_step(PATCHED, REFUSED)], False),
        ([a_step(STOCK, RIGHT), a_step(PATCHED, HARMED)], False),
        ([a_step(STOCK, RIGHT), a_step(PATCHED, NOT_RUN)], False),
        ([a_step(PATCHED, REFUSED)], False),
        ([a_step(STOCK, CRASH, ""), a_step(PATCHED, CRASH, "")], False),  # the task's process died
        ([a_step(STOCK, CRASH, kind=WEIGHTS), a_step(PATCHED, CRASH, kind=WEIGHTS)], False),
        ([a_step(STOCK, CRASH), a_step(PATCHED, REFUSED, **{audit.WAS_RIGHT: True})], False),
        ([a_step(PATCHED, RIGHT, verify=["alone"])], False),
        ([a_step(STOCK, RIGHT, verify=["alone"])], False),
    ],
)
def test_a_step_may_stop_only_where_stock_fails_too(cells, passes):
    assert (list(audit.of_the_cells(OLDER, {cell.key: cell for cell in cells})) == []) is passes


def test_the_audit_notices_a_range_that_is_wrong(finished):
    key = Key(PROBES, "patch-positions", "", STOCK)
    finished[OLDER][key] = replace(finished[OLDER][key], verdict=CRASH)
    for cells in finished.values():
        if cell := plan.probe(cells, "sliding-cache", STOCK):
            cells[cell.key] = replace(cell, verdict=RIGHT)
    found = audit.problems(finished)
    assert {f"{OLDER}: patch-positions shows on stock outside its range", "sliding-cache shows on no stack"} <= set(
        found
    )


@pytest.fixture
def gathering(monkeypatch, finished):
    monkeypatch.setattr(plan, "load", lambda: finished)
    monkeypatch.setattr(store, "save", lambda *_: None)
    return evidence.Gathering()


def test_a_step_that_was_right_fails_until_it_is_right_again(gathering):
    task = Task(STEPS, "any")
    for verdict, passes in [(REFUSED, True), (RIGHT, True), (REFUSED, False), (REFUSED, False), (RIGHT, True)]:
        gathering.add(OLDER, task, [a_step(STOCK, WRONG), a_step(PATCHED, verdict)])
        assert (list(audit.of_the_cells(OLDER, gathering.evidence[OLDER])) == []) is passes


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_probe_that_the_lab_has_moved_is_due_on_every_stack(gathering, has_moved):
    before = plan.probe(gathering.evidence[OLDER], "packed-samples", STOCK)
    now = replace(before, code="after an edit", verdict=NOT_RUN if has_moved else before.verdict)
    gathering.add(OLDER, Task(PROBES, "packed-samples", (STOCK,)), [now])
    left = [each for each, cells in gathering.evidence.items() if plan.is_current(cells.get(now.key))]
    assert left == ([OLDER] if has_moved else stacks.listed())


def test_a_cell_is_stored_whole(tmp_path):
    cells = [a_step(STOCK, WRONG, verify=["alone"]), Cell("", PATCHED, RIGHT, kind=SETUP)]
    store.save(OLDER, cells, tmp_path)
    assert store.load(OLDER, tmp_path) == {cell.key: cell for cell in cells}


def test_the_headline_counts_only_what_a_stock_run_can_meet():
    met = headline.reachable(OLDER, STORED[OLDER])
    assert met["sampling-defaults"] and not met["sampled-markers"]
    apart = {"packed-samples", "prompt-truncation", "frozen-tower", "shared-prompt"}
    assert all(plan.probe(STORED[OLDER], name, STOCK).verdict in BAD for name in apart) and apart.isdisjoint(met)
    before_images = Stack.parse("4.49.0+0.15.2")
    assert headline.reachable(before_images, STORED[before_images]) == {}


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_class_that_did_not_run_is_no_pass(finished, is_recorded):
    def counts():
        row = re.search(r"A fix's \[probe.*", headline.summary(finished))[0]
        ran, inferred, *_, not_run = (int(text.replace(",", "")) for text in row.split("|")[1:-1])
        return ran + inferred, not_run

    each = max(
        (each for each in plan.classes(finished) if each.fault_id == "packed-samples"), key=lambda c: len(c.stacks)
    )
    (right, not_run), key = counts(), Key(PROBES, each.fault_id, "", PATCHED)
    for member in [member for member in each.stacks if key in finished[member]]:
        cell = finished[member].pop(key)
        finished[member] |= {key: replace(cell, verdict=NOT_RUN)} if is_recorded else {}
    assert counts() == (right - len(each.stacks), not_run + len(each.stacks))


def test_the_tested_bounds_are_the_lists():
    for package, (oldest, newest) in stack.TESTED.items():
        versions = sorted(filter(None, (each.versions[package] for each in stacks.listed())), key=release)
        assert newest == versions[-1] and oldest in versions


def test_new_releases_are_paired_raise_the_bounds_and_are_compared():
    listed = stacks.listed()
    assert releases.not_yet_listed(listed, [NEWEST.transformers], [NEWEST.trl]) == []
    new = releases.not_yet_listed(listed, [NEWEST.transformers, "9.0.0", "9.0.1"], [NEWEST.trl, "8.0.0"])
    assert new == [Stack("9.0.1", "8.0.0"), Stack("9.0.0")]
    with open(stack.__file__) as file:
        assert '("4.45.0", "9.0.1"), "trl": ("0.20.0", "8.0.0")}' in releases.with_the_bounds(file.read(), listed + new)
    key = Key(PROBES, "rotary-precision", "", STOCK)
    cells = STORED[NEWEST] | {key: replace(STORED[NEWEST][key], verdict=RIGHT)}
    first, second = releases.differences(new[0], STORED | {new[0]: cells}, STORED)
    assert f"from {NEWEST} in 1 of" in first and second == f"  probes, rotary-precision, stock: {WRONG} -> {RIGHT}"
