"""Takes several steps of one family, stock and patched, and judges them against references that no fix has moved."""

import contextlib
import functools
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import vlfix
from vlfix._lab.steps.cases import Judged, ended_by, keep_only_for_a_reference
from vlfix._lab.verdicts import HARMED, NOT_RUN, RIGHT

from ..cells import PATCHED, STOCK, Cell, Stopwatch

Prepare = Callable[[Any], object]


@dataclass(frozen=True)
class Trial:
    take: Callable[[Prepare], Any]
    """Takes the step. It gives the trainer to its argument first, if `verify` can check that trainer."""
    judge: Callable[[Any], Judged]
    """Gets what `take` returned, or the verdict on its error."""
    harm: Callable[[Any, Any], str | None] | None = None
    """Says what vlfix changed in a step that is right on stock. Without it, stock runs only if vlfix is not right."""
    verifies_stock: bool = False
    has_speedups: bool = False


@dataclass(frozen=True)
class _Taken:
    step: Any
    stops: list[str] | None
    """The checks of `verify` that would have stopped the run. None where it made none."""
    seconds: float


def _take(trial: Trial, side: str) -> _Taken:
    armed, watch = [], Stopwatch()

    def prepare(trainer: Any) -> None:
        if side == PATCHED or trial.verifies_stock:
            armed.append(vlfix.verify(trainer, on_failure="warn"))

    try:
        with contextlib.redirect_stderr(io.StringIO()):
            step = trial.take(prepare)
    except Exception as error:
        step = ended_by(error)
    checks = [check for verification in armed for check in verification.checks]
    return _Taken(step, [check.name for check in checks if check.verdict == "failed"] if checks else None, watch.lap())


def _on_stock(trials: Mapping[str, Trial]) -> dict[str, _Taken]:
    vlfix.undo()
    return {name: _take(trial, STOCK) for name, trial in trials.items()}


def _patched(trials: Mapping[str, Trial]) -> dict[str, _Taken]:
    """The steps with speed-ups come last, since calls of `apply` add up."""
    taken: dict[str, _Taken] = {}
    for has_speedups in sorted({trial.has_speedups for trial in trials.values()}):
        vlfix.apply(strict=True, speedups=has_speedups)
        taken |= {name: _take(trial, PATCHED) for name, trial in trials.items() if trial.has_speedups == has_speedups}
    return taken


def _judged(trials: Mapping[str, Trial], side: str, steps: dict[str, _Taken]) -> dict[str, Cell]:
    cells = {}
    for name, taken in steps.items():
        watch, found = Stopwatch(), trials[name].judge(taken.step)
        facts: dict[str, Any] = {"verify": taken.stops} if taken.stops else {}
        cells[name] = Cell(name, side, found.verdict, found.detail, facts, taken.seconds + watch.lap())
    return cells


def cells_of(family: str, trials: Mapping[str, Trial]) -> list[Cell]:
    before = _on_stock({name: trial for name, trial in trials.items() if trial.harm})
    after = _patched(trials)
    for_a_reference = functools.partial(keep_only_for_a_reference, family)
    for_a_reference()
    stock, patched = _judged(trials, STOCK, before), _judged(trials, PATCHED, after)
    doubtful = [name for name in trials if name not in stock and patched[name].verdict not in (RIGHT, NOT_RUN)]
    if doubtful:
        later = _on_stock({name: trials[name] for name in doubtful})
        for_a_reference()
        stock |= _judged(trials, STOCK, later)
    for name, trial in trials.items():
        if trial.harm and stock[name].verdict == patched[name].verdict == RIGHT:
            harm = trial.harm(before[name].step, after[name].step)
            patched[name] = replace(patched[name], verdict=HARMED, detail=harm) if harm else patched[name]
    return [cells[name] for name in trials for cells in (stock, patched) if name in cells]
