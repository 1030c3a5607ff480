"""A fault's probe. Each side is one cell, with the verdict of its worst case."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import vlfix
from vlfix._engine import registry
from vlfix._lab import doctor
from vlfix._lab.case import Case
from vlfix._lab.verdicts import NOT_RUN, OK, RIGHT

from .. import crashes, provenance
from ..cells import PATCHED, STOCK, Cell, Stopwatch


def warm_up() -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("trl").GRPOTrainer  # noqa: B018


def process_of(_: str) -> None:
    return None


def summary(side: str, outcomes: dict[str, doctor.Outcome], facts: dict[str, Any], seconds: float) -> Cell:
    name, worst = next(pair for pair in outcomes.items() if pair[1] is doctor.worst(list(outcomes.values())))
    detail = f"{name}: {worst.detail or worst}" if worst.is_bad else worst.detail
    facts = {"cases": sum(outcome.verdict != NOT_RUN for outcome in outcomes.values())} | facts
    facts = {key: value for key, value in facts.items() if value}
    return Cell("", side, RIGHT if worst.verdict == OK else worst.verdict, detail[:160], facts, seconds)


def _on_stock(fault_id: str, cases: Sequence[Case], watch: Stopwatch) -> Cell:
    from vlfix._lab.families import RECORDS  # `make test-gpu` imports this module before it has looked for torch

    seen = []

    def note(error: Exception) -> None:
        if not crashes.is_the_recorders_own(error):
            seen.append(crashes.described(fault_id, error))

    outcomes = {case.name: doctor.measure(case, note) for case in cases}
    harmed, spared = ([name for name in names if name in RECORDS] for names in doctor.by_subject(cases, outcomes))
    facts = {"harmed": harmed, "spared": spared, "probe": provenance.of_a_probe(fault_id), "crashes": seen}
    return summary(STOCK, outcomes, facts, watch.lap())


def cells(fault_id: str, sides: Sequence[str]) -> Iterator[Cell]:
    watch, fault = Stopwatch(), registry.fault_named(fault_id)
    vlfix.undo()
    cases = doctor.cases_of(fault)
    if STOCK in sides:
        yield _on_stock(fault_id, cases, watch)
    if PATCHED in sides:
        vlfix.apply(strict=True, speedups=fault.kind == "speed-up")  # a fix is judged without the speed-ups
        yield summary(PATCHED, {case.name: doctor.measure(case) for case in cases}, {}, watch.lap())
