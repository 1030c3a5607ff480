"""The census: training steps of one architecture. A case is named by its part and its trial, as in `tools: text`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import vlfix
from vlfix._engine import disabled
from vlfix._lab import shrinking
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import CASES, brief
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step
from vlfix._lab.verdicts import NOT_RUN, RIGHT, WRONG
from vlfix._seams import sharing

from ..cells import PATCHED, Cell
from . import POPULAR, step_trials
from .gpu_rules import IN_ONE_MICRO_BATCH, PLAINEST, RULES, with_every_expert
from .trials import Prepare, Trial, cells_of

_SAME_GRADIENT = 1e-5


def warm_up() -> None:
    take_step(Plan("llava", ["s", "s"], is_lora=True))
    cells_of("llava", {"": step_trials.offline("llava", list(step_trials.OFFLINE_CASES.values())[-1])})
    vlfix.undo()


def process_of(family: str) -> str:
    return family


def plain_cells(family: str, cases: Iterable[str] = CASES) -> list[Cell]:
    return cells_of(family, {f"GRPO: {name}": step_trials.beside_stock(Plan(family, **CASES[name])) for name in cases})


def _with_speedups(family: str) -> list[Cell]:
    """The step must be right, and have the gradient that it has without the speed-ups."""
    plan, shared, steps = Plan(family, **CASES[PLAINEST], settings=IN_ONE_MICRO_BATCH), set[str](), []
    reasons: dict[str, list[str]] = {}

    def take(prepare: Prepare) -> Recorded:
        steps.append(take_step(plan))
        vlfix.apply(speedups=True, strict=True)
        with sharing.within(shared=shared):
            steps.append(take_step(plan, prepare))
        reasons.update({name: list(given) for name, given in disabled.reasons.items()})
        return steps[-1]

    *_, cell = cells_of(family, {"speed-ups: on": replace(step_trials.of_a_plan(plan), take=take)})
    cell = replace(cell, facts=cell.facts | {"shared": sorted(shared), "disabled": reasons})
    if cell.verdict == RIGHT and not (gap := gradient_gap(steps[1].gradient, steps[0].gradient)) <= _SAME_GRADIENT:
        return [replace(cell, verdict=WRONG, detail=f"the speed-ups move the gradient by {gap:.1g}")]
    return [cell]


def under_rules(family: str, cases: dict[str, str | None]) -> list[Cell]:
    """`cases` gives each of a GPU's rules the plain case that it changes."""
    plans = {
        f"rules: {name}": (RULES[name].plan(family, case), RULES[name].has_speedups) for name, case in cases.items()
    }
    cells = cells_of(family, {name: step_trials.of_a_plan(*pair) for name, pair in plans.items()})
    wrong = [cell.case for cell in cells if cell.side == PATCHED and cell.verdict == WRONG]
    again = {
        name: step_trials.of_a_plan(with_every_expert(plan), has_speedups)
        for name, (plan, has_speedups) in plans.items()
        if name in wrong and plan.precision != "fp32"
    }
    retaken = [replace(cell, facts=cell.facts | {"with every expert": True}) for cell in cells_of(family, again)]
    return [cell for cell in cells if cell.case not in again] + retaken


def _further_cells(family: str, right: Sequence[str]) -> Iterator[Cell]:
    """`right` are the family's plain cases that are right with vlfix."""
    # The older stacks take some parts with the popular families only. Flash attention's masks differ by family.
    takes_all = bool(right) and (family in POPULAR or has_trl(">=1.20"))
    # The rules and the offline steps depend on the model, which the stack with TRL 1.20 shares with the newest.
    takes_the_models_parts = family in POPULAR or not has_trl(">=1.21")
    yield from _with_speedups(family) if PLAINEST in right else ()
    rules = [name for name in RULES if right and takes_the_models_parts and (takes_all or name == "flash")]
    yield from under_rules(family, {n: next(c for c in (RULES[n].case, PLAINEST, *right) if c in right) for n in rules})
    trials: dict[str, Trial] = {}
    if takes_all and has_trl(">=1.1"):
        trials |= {f"tools: {n}": step_trials.with_a_tool(family, case) for n, case in step_trials.TOOL_CASES.items()}
    if family in POPULAR:
        trials |= {f"stored: {n}": step_trials.on_stored_rows(family, *c) for n, c in step_trials.STORED_CASES.items()}
    if takes_the_models_parts:
        trials |= {f"offline: {n}": step_trials.offline(family, step) for n, step in step_trials.OFFLINE_CASES.items()}
    yield from cells_of(family, trials)


def cells(family: str, _: Sequence[str]) -> list[Cell]:
    try:
        shrinking.tiny(family)
    except Exception as error:
        return [Cell("building", PATCHED, NOT_RUN, brief(error))]
    plain = plain_cells(family)
    patched = [cell for cell in plain if cell.side == PATCHED]
    if all(cell.verdict == NOT_RUN for cell in patched):
        return [Cell("building", PATCHED, NOT_RUN, patched[0].detail, seconds=sum(cell.seconds for cell in plain))]
    right = [cell.case.partition(": ")[2] for cell in patched if cell.verdict == RIGHT]
    return [*plain, *_further_cells(family, right)]
