import json
import os
import subprocess
import sys

import pytest
import torch
from stacks import VERSIONS, slow_before_5

from matrix import plan, store
from matrix.cells import STOCK
from matrix.sample import NOT_ON_THE_NEWEST_TORCH
from matrix.stacks import Stack, listed
from vlfix._engine.releases import matches
from vlfix._lab.verdicts import BAD


def doctor(*arguments, **variables):
    command = [sys.executable, "-m", "vlfix", "doctor", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=900)


def recorded_cells(stack):
    """The matrix has the oldest main stack only beside a TRL, whose faults cannot show here."""
    cells = store.load(stack) or store.load(next(each for each in listed() if each.transformers == stack.transformers))
    return [plan.probe(cells, fault.id, STOCK) for fault in plan.faults_of(stack)]


@pytest.mark.slow
def test_stock_shows_exactly_the_faults_that_the_matrix_saw_and_patched_shows_none():
    done = doctor("--json", VLFIX="1")
    record = json.loads(done.stdout)
    faults = record["faults"]
    assert [fault for fault in faults if fault["patched"]["verdict"] not in ("ok", "not run")] == []
    shown = {fault["id"] for fault in faults if fault["stock"]["verdict"] in ("crash", "silently wrong")}
    assert shown <= {fault["id"] for fault in faults if fault["state"] in ("applied", "pending")}
    cells = recorded_cells(Stack(VERSIONS["transformers"], VERSIONS["trl"]))
    mended_by_torch = NOT_ON_THE_NEWEST_TORCH if matches({"torch": ">=2.16"}, VERSIONS) else set()
    assert shown == {cell.subject for cell in cells if cell.verdict in BAD} - mended_by_torch
    versions = VERSIONS | {"torch": torch.__version__}  # its build's tag shows only once it is imported
    assert (done.returncode, record["ok"], record["versions"]) == (0, True, versions)


@slow_before_5
def test_a_fault_left_unpatched_fails_the_command():
    done = doctor("rotary-precision", VLFIX_SKIP="rotary-precision")
    assert done.returncode == 1
    assert "silently wrong by" in done.stdout and "its fix is skipped" in done.stdout
    assert "\033" not in done.stdout + done.stderr
