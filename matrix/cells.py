"""The one unit of evidence: a verdict on one case, on one stack, stock or patched."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STOCK, PATCHED = SIDES = ("stock", "patched")


class Task(NamedTuple):
    """What a worker runs in one go. Its cells are stored together, or not at all."""

    kind: str
    """A module of `matrix/kinds`."""
    subject: str
    """Such as a fault, a family or a run's number."""
    sides: tuple[str, ...] = SIDES


class Key(NamedTuple):
    kind: str
    subject: str
    case: str
    side: str


@dataclass(frozen=True)
class Cell:
    """A kind fills in the fields up to `seconds`, and the worker the rest."""

    case: str
    side: str
    verdict: str
    """A word of `vlfix/_lab/verdicts.py`."""
    detail: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    kind: str = ""
    subject: str = ""
    among: int = 1
    """The number of cells that its task gave, so that a lost one is noticed."""
    code: str = ""
    """The library's fingerprint."""
    hardware: str = ""

    @property
    def key(self) -> Key:
        return Key(self.kind, self.subject, self.case, self.side)


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def lap(self) -> float:
        """Returns the seconds since the last lap."""
        before, self._start = self._start, time.monotonic()
        return self._start - before
