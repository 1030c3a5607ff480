"""Finds the tests that ran on no stack. A skip is no pass, so each must run somewhere."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlfix._engine.releases import matches

from .environments import ROOT
from .stacks import Stack

Report = Mapping[str, Mapping[str, Any]]
"""What `tests/conftest.py` writes: for each test's id, its `outcome` and the ranges that it `needs`."""


def files_in(arguments: Sequence[str]) -> set[str]:
    """Returns the test files that pytest takes for these arguments."""
    paths = [ROOT / text for text in arguments if not text.startswith("--")]
    found = {file for path in paths for file in (path.rglob("test_*.py") if path.is_dir() else [path])}
    return {name for file in found if f"--ignore={(name := str(file.relative_to(ROOT)))}" not in arguments}


def _functions_in(file: str) -> list[str]:
    """They are read from the source, since a file that skips itself as a whole reports none."""
    nodes = ast.parse((ROOT / file).read_text()).body
    return [f"{file}::{n.name}" for n in nodes if isinstance(n, ast.FunctionDef) and n.name.startswith("test_")]


def _can_run(needs: Sequence[Mapping[str, str]], stacks: Sequence[Stack | None]) -> bool:
    return any(all(matches(ranges, stack.pins) for ranges in needs) for stack in stacks if stack)


def complaints(
    reports: Sequence[Report], stacks_by_file: Mapping[str, Sequence[Stack | None]], is_whole: bool
) -> Iterator[str]:
    """`stacks_by_file` has the stacks of every suite, also of those that a run which is not whole leaves out."""
    for file, stacks in stacks_by_file.items():
        for function in _functions_in(file):
            found = [
                (name, each) for report in reports for name, each in report.items() if name.split("[")[0] == function
            ]
            impossible = {name for name, each in found if each["needs"] and not _can_run(each["needs"], stacks)}
            yield from (f"{name} needs releases that no stack of its suites has" for name in sorted(impossible))
            if impossible or any(each["outcome"] == "ran" for _, each in found):
                continue
            if is_whole or not any(each["outcome"] == "slow" or each["needs"] for _, each in found):
                yield f"{function} ran on no stack"
