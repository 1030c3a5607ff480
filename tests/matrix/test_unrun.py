"""A test that runs on no stack fails its suite."""

import pytest

from matrix import suites, unrun
from matrix.stacks import MAIN

FILE = "tests/matrix/test_unrun.py"


def complaints(outcomes, needs=(), is_whole=False):
    reports = [{f"{FILE}::test_which_outcomes_pass[x]": {"outcome": each, "needs": needs}} for each in outcomes]
    return [text for text in unrun.complaints(reports, {FILE: MAIN}, is_whole) if "which_outcomes" in text]


@pytest.mark.parametrize(
    ("outcomes", "needs", "is_whole", "passes"),
    [
        (["skipped", "ran"], [], True, True),
        (["skipped", "skipped"], [], False, False),
        ([], [], False, False),  # its file skipped itself
        (["slow"], [], False, True),
        (["skipped"], [{"trl": "<0.21"}], False, True),  # `make test-all` has such a stack
        (["skipped"], [{"trl": "<0.21"}], True, False),
        (["slow"], [{"trl": ">=99"}], False, False),
        (["skipped"], [{"trl": "<0.21"}, {"torch": ">=2.9"}], False, False),
    ],
)
def test_which_outcomes_pass(outcomes, needs, is_whole, passes):
    assert (complaints(outcomes, needs, is_whole) == []) is passes


def test_every_file_is_in_a_suite():
    assert suites.unrun_tests([], [], is_whole=True) == []
