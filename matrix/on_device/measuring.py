"""Turns a probe, or a whole run, into cells."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import vlfix
from vlfix._engine import registry
from vlfix._lab import doctor
from vlfix._lab.case import Case, gap, relative_gap
from vlfix._lab.verdicts import NOT_RUN, RIGHT

from ..cells import PATCHED, STOCK, Cell, Stopwatch
from ..kinds.probes import summary


def _with_its_traceback(case: Case) -> doctor.Outcome:
    return doctor.measure(case, traceback.print_exception)


def patched_run(measure: Callable[[], float], tolerance: float) -> list[Cell]:
    vlfix.undo()
    vlfix.apply(strict=True)
    watch, outcome = Stopwatch(), _with_its_traceback(Case("", measure, tolerance))
    return [summary(PATCHED, {"the run": outcome}, {"distance": outcome.distance}, watch.lap())]


def _autocast() -> contextlib.AbstractContextManager[object]:
    import torch

    from vlfix._lab.models import Hardware

    return torch.autocast(Hardware.device, torch.bfloat16, cache_enabled=False)  # a cache would outlive a step


@functools.cache
def _rounding() -> float:
    """Returns how far bf16 moves the logits or the gradient of stock's tiny models, on one plain sample."""
    from vlfix._lab.families import present
    from vlfix._lab.models import backward, build, logits
    from vlfix._lab.samples import two_prompts

    gaps = []
    for family in present("qwen2_5_vl", "llava", "gemma3"):
        model, inputs = build(family), two_prompts(family)[0].inputs
        with _autocast():
            rounded = logits(model, inputs)
        exact = logits(model, inputs)
        gaps += [gap(rounded, exact), relative_gap(backward(model, rounded), backward(model, exact))]
    return max(gaps)


def _in_bf16(case: Case) -> Case:
    from vlfix._lab.steps.rounding import MOST_TIMES_THE_ROUNDING

    def measure() -> Any:
        with _autocast():
            return case.measure()

    return replace(case, measure=measure, tolerance=max(case.tolerance, MOST_TIMES_THE_ROUNDING * _rounding()))


def both_sides(fault_id: str, in_bf16: bool) -> list[Cell]:
    watch, fault = Stopwatch(), registry.fault_named(fault_id)
    vlfix.undo()
    cases = [_in_bf16(case) if in_bf16 else case for case in doctor.cases_of(fault)]
    stock = summary(STOCK, {case.name: doctor.measure(case) for case in cases}, {}, watch.lap())
    vlfix.apply(strict=True, speedups=fault.kind == "speed-up")
    patched = {case.name: _with_its_traceback(case) for case in cases}
    not_run = [name for name, outcome in patched.items() if outcome.verdict == NOT_RUN]
    return [stock, summary(PATCHED, patched, {"cases not run": not_run}, watch.lap())]


def generated_run(number: int) -> list[Cell]:
    """Draws one on a single rank in fp32, since the generated runs' ranks and half precision are a CPU's."""
    from ..kinds.generated import as_cells
    from ..runs import drawing, judge

    run = next(
        drawing.draw_with({"ranks": "one", "precision": "fp32", "attention": "sdpa", "release": "known"}, number)
    )
    watch, verdict = Stopwatch(), judge.with_vlfix_alone(run)
    stock = "" if verdict.kind == RIGHT else judge.on_stock(run).kind
    return list(as_cells(run, replace(verdict, stock=stock, seconds=watch.lap())))
