import gc
import importlib.util
import json
import os
from pathlib import Path

import hypothesis
import pytest

import vlfix
from vlfix._lab.case import forget_the_last_precision

pytest.register_assert_rewrite("launchers", "layouts", "ranks", "side_by_side")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],  # shrinking a failure that builds models takes minutes
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

os.environ["OMP_NUM_THREADS"] = "1"  # fastest for tiny models, and safe to fork
gc.set_threshold(50_000)  # the default walks the heap again and again while torch is imported


def pytest_addoption(parser):
    parser.addoption("--fault", action="append", default=[], help="in the contract test, take only this fault")
    parser.addoption("--outcomes", type=Path, help="write there what became of each test, for matrix/unrun.py")


OUTCOMES = {}


def pytest_sessionstart():
    """The first backward pass starts a thread for each device that torch then sees, and a fork cannot use those.

    Fake tensors make it see one, so that pass must come before them.
    """
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").ones(1, requires_grad=True).backward()


def pytest_itemcollected(item):
    needs = [mark.kwargs for mark in item.iter_markers("needs")]
    OUTCOMES[item.nodeid] = {"outcome": "slow", "needs": needs}  # it stays so only if the test is deselected
    if not all(importlib.import_module("stacks").has(**ranges) for ranges in needs):
        item.add_marker(pytest.mark.skip(reason=f"needs {needs}"))


def pytest_runtest_logreport(report):
    if report.skipped or report.when == "call":
        OUTCOMES[report.nodeid]["outcome"] = "skipped" if report.skipped else "ran"


def pytest_sessionfinish(session):
    if path := session.config.getoption("outcomes"):
        path.write_text(json.dumps(OUTCOMES))


@pytest.fixture(autouse=True)
def imports_out_of_the_collector():
    """Each trainer collects garbage, and would walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def stock_afterwards():
    yield
    vlfix.undo()
    forget_the_last_precision()


@pytest.fixture
def patched():
    vlfix.apply(strict=True)
