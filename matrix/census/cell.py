"""Runs inside a stack: `python -m matrix.census.cell OUTPUT [FAMILY ...]`. It goes on where it stopped."""

import contextlib
import functools
import gc
import io
import json
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import vlfix
from vlfix._engine import disabled, registry
from vlfix._lab import doctor, shrinking
from vlfix._lab.case import TOLERANCE
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import (
    CASES,
    FAULTS_OF_ONE_SAMPLE,
    Judged,
    attempted,
    brief,
    ended_by,
    judged,
    keep_only,
    side_by_side,
)
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step
from vlfix._lab.steps.tool_calls import tool_step
from vlfix._lab.training import has_trl
from vlfix._lab.verdicts import NOT_RUN, RIGHT, WRONG
from vlfix._seams import sharing

from .. import provenance
from . import POPULAR
from .gpu_rules import IN_ONE_MICRO_BATCH, PLAINEST, RULES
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
    """Takes the patched step again, where stock has switched to another mode of checkpointing."""
    if isinstance(stock, Judged) or isinstance(patched, Judged) or stock.was_reentrant == patched.was_reentrant:
        return None
    return take_step(replace(plan, is_reentrant=stock.was_reentrant))


def _with_speedups(plan: Plan) -> tuple[Recorded | Judged, dict[str, Any]]:
    """Takes the step without the speed-ups and with them. Returns the second, and what it shared."""
    if isinstance(unshared := attempted(plan), Judged):
        return unshared, {}
    vlfix.apply(speedups=True, strict=True)
    with sharing.within(shared=(shared := set[str]())):
        attempt = _verified(plan)
    found: dict[str, Any] = {"shared": sorted(shared), "verify": attempt.stops}
    if isinstance(attempt.step, Recorded):
        found["gradient"] = float(f"{gradient_gap(attempt.step.gradient, unshared.gradient):.1g}")
    reasons = {fault.id: own for fault in registry.faults() if (own := list(disabled.reasons.get(fault.id, ())))}
    return attempt.step, found | {"disabled": reasons}


def _keep_only_for_the_reference(family: str) -> None:
    keep_only(fault for fault, families in FAULTS_OF_ONE_SAMPLE.items() if family in families)


def under_a_rule(family: str, name: str, case: str | None = None) -> dict[str, Any]:
    """Returns the patched step's verdict under one of a GPU's rules. Stock takes it only if that is not right."""
    plan, found = RULES[name].plan(family, case), dict[str, Any]()
    for side in ("patched", "stock"):
        vlfix.undo()
        if side == "patched":
            vlfix.apply(strict=True, speedups=RULES[name].has_speedups)
        attempt = _verified(plan) if side == "patched" else _Attempt(attempted(plan), None)
        _keep_only_for_the_reference(family)
        (outcome,) = judged(plan, [attempt.step])
        found |= {side: outcome.verdict} | ({f"{side} detail": outcome.detail} if outcome.detail else {})
        found |= {"verify": attempt.stops} if attempt.stops else {}
        if outcome.verdict in (RIGHT, NOT_RUN):
            break
    return found


def with_a_tool(family: str, name: str) -> dict[str, str]:
    """Returns the patched step's verdict. Stock takes the step only if that is not right."""
    case, found = TOOL_CASES[name], dict[str, str]()
    for side in ("patched", "stock"):
        vlfix.undo()
        if side == "patched":
            vlfix.apply(strict=True)
        try:
            judge = tool_step(family, case.rows, case.returned, case.source, case.is_an_environment)
        except Exception as error:
            outcome = ended_by(error)
        else:
            _keep_only_for_the_reference(family)
            outcome = _by_its_gap(functools.partial(judge, case.returned))
        found |= {side: outcome.verdict} | ({f"{side} detail": outcome.detail} if outcome.detail else {})
        if outcome.verdict in (RIGHT, NOT_RUN):
            break
    return found


def _by_its_gap(judge: Callable[[], float]) -> Judged:
    try:
        return Judged(RIGHT) if (gap := judge()) < TOLERANCE else Judged(WRONG, f"by {gap:.1g}")
    except Exception as error:  # the family cannot take that sample even alone
        return Judged(NOT_RUN, brief(error))


def examine(family: str, cases: Sequence[str] = tuple(CASES), with_speedups: bool = True) -> dict[str, Any]:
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
    in_one_batch = Plan(family, **CASES["unequal images"], settings=IN_ONE_MICRO_BATCH)
    sped_up = _with_speedups(in_one_batch) if with_speedups else None

    _keep_only_for_the_reference(family)
    entry: dict[str, Any] = {"cases": {}}
    for name, plan in plans.items():
        stops = {"stock": stock[name].stops, "patched": patched[name].stops}
        before, after = judged(plan, [stock[name].step, patched[name].step])
        entry["cases"][name] = side_by_side(before, after, in_stocks_mode[name]) | {"verify": stops}
    if all(case["patched"] == NOT_RUN for case in entry["cases"].values()):
        return {"not built": entry["cases"][cases[0]]["patched detail"]}
    if sped_up:
        (outcome,) = judged(in_one_batch, [sped_up[0]])
        detail = {"detail": outcome.detail} if outcome.detail else {}
        entry["speed-ups"] = {"verdict": outcome.verdict} | sped_up[1] | detail
    return entry


def _named_entry(family: str) -> tuple[str, dict[str, Any]]:
    entry = examine(family)
    right = [name for name, case in entry.get("cases", {}).items() if case["patched"] == RIGHT]
    # The older stacks take these with the popular families only, but for flash attention, whose masks differ by family.
    takes_all = bool(right) and (family in POPULAR or has_trl(">=1.20"))
    for name, rule in RULES.items():
        if right and (takes_all or name == "flash"):
            case = next(case for case in (rule.case, PLAINEST, *right) if case in right)
            entry.setdefault("rules", {})[name] = under_a_rule(family, name, case)
    if takes_all and has_trl(">=1.1"):
        entry["tools"] = {name: with_a_tool(family, name) for name in TOOL_CASES}
    return family, entry


def main(output: str, *named: str) -> None:
    source = provenance.current()
    path = Path(output)
    path.parent.mkdir(exist_ok=True)
    entries = json.loads(path.read_text()) if path.exists() else {}
    listed = list(shrinking.architectures())
    due = [name for name in listed if (name in named if named else not provenance.is_current(entries.get(name, {})))]
    with doctor.test_bench():
        take_step(Plan("llava", ["s", "s"], is_lora=True))  # so that every fork starts with all imports done
        gc.freeze()  # each trainer collects garbage, and would walk all that has been imported
        with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
            for count, (family, entry) in enumerate(pool.imap_unordered(_named_entry, due), 1):
                entries[family] = source | entry
                lines = [f" {json.dumps(name)}: {json.dumps(entries[name])}" for name in listed if name in entries]
                path.with_suffix(".draft").write_text("{\n" + ",\n".join(lines) + "\n}\n")
                path.with_suffix(".draft").replace(path)
                print(f"[{count}/{len(due)}] {family}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
