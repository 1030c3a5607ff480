"""Takes a failing run back to its fewest settings."""

import dataclasses
from collections.abc import Callable

from .settings import VALUES, Run, obstacle


def _plainer(run: Run, names: list[str]) -> Run:
    return dataclasses.replace(run, **{name: VALUES[name][0] for name in names})


def shrunk(run: Run, still_fails: Callable[[Run], bool]) -> Run:
    """Returns a run that still fails, and that passes if any one of its settings is put back to the plainest value."""
    tried, size = {run}, 4  # most settings have no part in a fault, so they first go several at a time
    while True:
        names = [name for name, value in vars(run).items() if value != VALUES[name][0]][::-1]
        before = run
        for start in range(0, len(names), size):
            candidate = _plainer(run, names[start : start + size])
            if candidate not in tried and not obstacle(vars(candidate)):
                tried.add(candidate)
                run = candidate if still_fails(candidate) else run
        if size == 1 and run == before:
            return run
        size = 1
