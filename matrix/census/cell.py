"""Runs inside a stack: `python -m matrix.census.cell OUTPUT PARTS [FAMILY ...]`. It goes on where it stopped."""

import contextlib
import functools
import gc
import io
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import vlfix
from vlfix._engine import disabled
from vlfix._lab import doctor, shrinking
from vlfix._lab.case import TOLERANCE
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import (
    CASES,
    Judged,
    attempted,
    brief,
    ended_by,
    judged,
    keep_only_for_a_reference,
    side_by_side,
)
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step
from vlfix._lab.steps.stored import stored_step
from vlfix._lab.steps.tool_calls import tool_step
from vlfix._lab.training import has_trl
from vlfix._lab.verdicts import NOT_RUN, RIGHT, WRONG
from vlfix._seams import sharing

from .. import provenance
from . import PARTS, POPULAR
from .gpu_rules import IN_ONE_MICRO_BATCH, PLAINEST, RULES, with_every_expert
from .offline import OFFLINE_STEPS, offline_case
from .stored import STORED_CASES
from .tools import TOOL_CASES


@dataclass(frozen=True)
class _Attempt:
    step: Recorded | Judged
    stops: list[str] | None
    """The checks of `verify` that would have stopped the run. None where it ended before they were made."""


def _verified(plan: Plan) -> _Attempt:
    armed = []
    with contextlib.redirect_stderr(io.StringIO()):
        step = attempted(plan, lambda trainer: armed.append(vlfix.verify(trainer, on_failure="warn")))
    checks = armed[0].checks if armed else []
    return _Attempt(step, [check.name for check in checks if check.verdict == "failed"] if checks else None)


def _in_stocks_mode(plan: Plan, stock: Recorded | Judged, patched: Recorded | Judged) -> Recorded | None:
    """Takes the patched step again, where stock runs in another mode of checkpointing."""
    if isinstance(stock, Judged) or isinstance(patched, Judged):
        return None
    if stock.was_reentrant != patched.was_reentrant:
        return take_step(replace(plan, is_reentrant=stock.was_reentrant))
    if not stock.was_reentrant or not vlfix.status()["balancing-loss"].acted:
        return None
    # That fix switches the experts' layers. Stock is right without it only since their loss has next to no weight here.
    vlfix.undo()
    vlfix.apply(skip=["balancing-loss"], strict=True)
    try:
        return take_step(plan)
    finally:
        vlfix.undo()
        vlfix.apply(strict=True)


def with_speedups(family: str) -> dict[str, Any]:
    """Takes a step without the speed-ups and with them. Returns the second's verdict, and what it shared."""
    plan, found = Plan(family, **CASES[PLAINEST], settings=IN_ONE_MICRO_BATCH), dict[str, Any]()
    vlfix.undo()
    vlfix.apply(strict=True)
    if isinstance(step := attempted(plan), Recorded):
        vlfix.apply(speedups=True, strict=True)
        with sharing.within(shared=(shared := set[str]())):
            attempt = _verified(plan)
        found = {"shared": sorted(shared), "verify": attempt.stops}
        if isinstance(attempt.step, Recorded):
            found["gradient"] = float(f"{gradient_gap(attempt.step.gradient, step.gradient):.1g}")
        step, found["disabled"] = attempt.step, {name: list(reasons) for name, reasons in disabled.reasons.items()}
    keep_only_for_a_reference(family)
    (outcome,) = judged(plan, [step])
    return {"verdict": outcome.verdict} | found | ({"detail": outcome.detail} if outcome.detail else {})


def under_a_rule(family: str, name: str, case: str | None = None) -> dict[str, Any]:
    """Returns the patched step's verdict under one of a GPU's rules. Stock takes it only if that is not right."""
    found = _patched_and_if_need_be_stock(family, name, plan := RULES[name].plan(family, case))
    if found["patched"] == WRONG and plan.precision != "fp32":
        again = _patched_and_if_need_be_stock(family, name, with_every_expert(plan))
        return again | {"with its own choice of experts": found["patched detail"]}
    return found


def _patched_and_if_need_be_stock(family: str, name: str, plan: Plan) -> dict[str, Any]:
    found = dict[str, Any]()
    for side in ("patched", "stock"):
        vlfix.undo()
        if side == "patched":
            vlfix.apply(strict=True, speedups=RULES[name].has_speedups)
        attempt = _verified(plan) if side == "patched" else _Attempt(attempted(plan), None)
        keep_only_for_a_reference(family)
        (outcome,) = judged(plan, [attempt.step])
        found |= {side: outcome.verdict} | ({f"{side} detail": outcome.detail} if outcome.detail else {})
        found |= {"verify": attempt.stops} if attempt.stops else {}
        if outcome.verdict in (RIGHT, NOT_RUN):
            break
    return found


def _patched_and_then_stock(family: str, take: Callable[[], Callable[[], float]]) -> dict[str, str]:
    """`take` takes a step, and returns its judge. Stock takes the step only if the patched one is not right."""
    found = dict[str, str]()
    for side in ("patched", "stock"):
        vlfix.undo()
        if side == "patched":
            vlfix.apply(strict=True)
        try:
            judge = take()
        except Exception as error:
            outcome = ended_by(error)
        else:
            keep_only_for_a_reference(family)
            outcome = _by_its_gap(judge)
        found |= {side: outcome.verdict} | ({f"{side} detail": outcome.detail} if outcome.detail else {})
        if outcome.verdict in (RIGHT, NOT_RUN):
            break
    return found


def with_a_tool(family: str, name: str) -> dict[str, str]:
    def take() -> Callable[[], float]:
        judge = tool_step(family, case.rows, case.returned, case.source, case.is_an_environment)
        return functools.partial(judge, case.returned)

    case = TOOL_CASES[name]
    return _patched_and_then_stock(family, take)


def _by_its_gap(judge: Callable[[], float]) -> Judged:
    try:
        return Judged(RIGHT) if (gap := judge()) < TOLERANCE else Judged(WRONG, f"by {gap:.1g}")
    except Exception as error:  # the family cannot take that sample even alone
        return Judged(NOT_RUN, brief(error))


def examine(family: str, cases: Sequence[str] = tuple(CASES)) -> dict[str, Any]:
    """Returns the family's entry. Call it inside `test_bench`, with no fix applied."""
    try:
        shrinking.tiny(family)
    except Exception as error:
        return {"not built": brief(error)}
    plans = {name: Plan(family, **CASES[name]) for name in cases}
    stock = {name: _verified(plan) for name, plan in plans.items()}
    vlfix.apply(strict=True)
    patched = {name: _verified(plan) for name, plan in plans.items()}
    in_stocks_mode = {name: _in_stocks_mode(plan, stock[name].step, patched[name].step) for name, plan in plans.items()}

    keep_only_for_a_reference(family)
    entry: dict[str, Any] = {"cases": {}}
    for name, plan in plans.items():
        stops = {"stock": stock[name].stops, "patched": patched[name].stops}
        before, after = judged(plan, [stock[name].step, patched[name].step])
        entry["cases"][name] = side_by_side(before, after, in_stocks_mode[name]) | {"verify": stops}
    if all(case["patched"] == NOT_RUN for case in entry["cases"].values()):
        return {"not built": entry["cases"][cases[0]]["patched detail"]}
    return entry


def _part_of(family: str, part: str, right: list[str]) -> dict[str, Any]:
    """`right` are the family's plain cases that are right with vlfix."""
    # The older stacks take some parts with the popular families only. Flash attention's masks differ by family.
    takes_all = bool(right) and (family in POPULAR or has_trl(">=1.20"))
    # These two depend on the model, which the stack with TRL 1.20 shares.
    if part in ("rules", "offline") and has_trl(">=1.21") and family not in POPULAR:
        return {}
    if part == "speed-ups":
        return with_speedups(family)
    if part == "rules":
        rules = {name: rule for name, rule in RULES.items() if right and (takes_all or name == "flash")}
        cases = {name: next(c for c in (rule.case, PLAINEST, *right) if c in right) for name, rule in rules.items()}
        return {name: under_a_rule(family, name, case) for name, case in cases.items()}
    if part == "tools":
        return {name: with_a_tool(family, name) for name in TOOL_CASES if takes_all and has_trl(">=1.1")}
    if part == "stored":
        steps = {name: functools.partial(stored_step, family, *case) for name, case in STORED_CASES.items()}
        return {name: _patched_and_then_stock(family, take) for name, take in steps.items() if family in POPULAR}
    return {name: offline_case(family, step) for name, step in OFFLINE_STEPS.items()}


def _named_entry(parts: Sequence[str], due: tuple[str, dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    """Runs the whole entry, or only these parts of the one that there is."""
    (family, entry), source = due, provenance.current()
    entry = entry if parts else source | examine(family)
    right = [name for name, case in entry.get("cases", {}).items() if case["patched"] == RIGHT]
    for part in (parts or PARTS) if "cases" in entry else ():
        if found := _part_of(family, part, right):
            entry[part] = found
            entry |= {"later": entry.get("later", {}) | {part: source}} if parts else {}
    return family, entry


def main(output: str, parts: str, *named: str) -> None:
    path, chosen = Path(output), parts.split()
    path.parent.mkdir(exist_ok=True)
    entries = json.loads(path.read_text()) if path.exists() else {}
    listed = list(shrinking.architectures())

    def is_due(family: str) -> bool:
        entry = entries.get(family, {})
        sources = [entry.get("later", {}).get(part, entry) for part in chosen] or [entry]
        return (family in named if named else not provenance.is_current(*sources)) and (not chosen or "cases" in entry)

    due = [(name, entries.get(name, {})) for name in listed if is_due(name)]
    with doctor.test_bench():
        take_step(Plan("llava", ["s", "s"], is_lora=True))  # so that every fork starts with all imports done
        offline_case("llava", list(OFFLINE_STEPS.values())[-1])
        vlfix.undo()
        provenance.fingerprint()
        gc.freeze()  # each trainer collects garbage, and would walk all that has been imported
        with multiprocessing.get_context("fork").Pool(
            int(os.environ.get("JOBS", 0)) or None, maxtasksperchild=1
        ) as pool:
            for count, (family, entry) in enumerate(
                pool.imap_unordered(functools.partial(_named_entry, chosen), due), 1
            ):
                entries[family] = entry
                lines = [f" {json.dumps(name)}: {json.dumps(entries[name])}" for name in listed if name in entries]
                path.with_suffix(".draft").write_text("{\n" + ",\n".join(lines) + "\n}\n")
                path.with_suffix(".draft").replace(path)
                print(f"[{count}/{len(due)}] {family}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
