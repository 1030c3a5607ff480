"""A seeded sample of the generated runs. The subject is a run's place in the draw."""

import itertools
from collections.abc import Iterator, Sequence

from vlfix._lab.verdicts import CRASH

from ..cells import PATCHED, STOCK, Cell
from ..runs import drawing, judge, many
from ..runs.settings import Run

_SEED = 1  # the tests take the runs of another
_drawn: list[Run] = []
_draw = drawing.draw(_SEED)
warm_up = many.warm_up


def process_of(_: str) -> None:
    return None  # the judge forks for each run


def as_cells(run: Run, verdict: judge.Verdict) -> Iterator[Cell]:
    found = CRASH if verdict.kind == judge.AS_ON_STOCK else verdict.kind
    yield Cell(str(run), PATCHED, found, verdict.detail[:160], seconds=verdict.seconds)
    if verdict.stock:
        yield Cell(str(run), STOCK, verdict.stock)


def cells(number: str, _: Sequence[str]) -> Iterator[Cell]:
    _drawn.extend(itertools.islice(_draw, max(int(number) + 1 - len(_drawn), 0)))
    for run, verdict in many.verdicts([_drawn[int(number)]], jobs=1):
        yield from as_cells(run, verdict)
