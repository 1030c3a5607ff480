"""Runs inside a stack: `python -m matrix.census.cell OUTPUT COMMIT [FAMILY ...]`. It goes on where it stopped."""

import contextlib
import io
import json
import multiprocessing
import sys
from pathlib import Path
from typing import Any

import vlfix
from vlfix._engine import asides, registry
from vlfix._lab import doctor, shrinking
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.cases import CASES, NOT_RUN, RIGHT, Judged, brief, judged, side_by_side
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._seams import sharing


def _verified(plan: Plan) -> tuple[Judged, list[str] | None]:
    """With the checks that would have stopped the run. None where it ended before they did."""
    armed = []
    with contextlib.redirect_stderr(io.StringIO()):
        outcome = judged(plan, lambda trainer: armed.append(vlfix.verify(trainer, on_failure="warn")))
    checks = armed[0].checks if armed else []
    return outcome, [check.name for check in checks if check.verdict == "failed"] if checks else None


def _with_speedups(family: str, plain: Judged) -> dict[str, Any]:
    """The case of unequal pictures again, in one micro-batch, so that it has something to share."""
    if plain.seen is None:
        return {"verdict": NOT_RUN}
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    plan = Plan(family, **CASES["unequal pictures"], settings=settings)
    unshared = take_step(plan)
    vlfix.apply(speedups=True, strict=True)
    with sharing.within(shared=(shared := set[str]())):
        outcome, stops = _verified(plan)
    found: dict[str, Any] = {"verdict": outcome.verdict, "shared": sorted(shared), "verify": stops}
    if outcome.verdict == RIGHT and outcome.seen:
        found["gradient"] = float(f"{gradient_gap(outcome.seen.gradient, unshared.gradient):.1g}")
    reasons = {fault.id: own for fault in registry.faults() if (own := list(asides.reasons.get(fault.id, ())))}
    return found | {"asides": reasons} | ({"detail": outcome.detail} if outcome.detail else {})


def _examine(family: str) -> tuple[str, dict[str, Any]]:
    try:
        shrinking.tiny(family)
    except Exception as error:
        return family, {"not built": brief(error)}
    stock = {name: _verified(Plan(family, **own)) for name, own in CASES.items()}
    vlfix.apply(strict=True)
    patched = {name: _verified(Plan(family, **own)) for name, own in CASES.items()}
    cases = {
        name: side_by_side(stock[name][0], outcome) | {"verify": {"stock": stock[name][1], "patched": stops}}
        for name, (outcome, stops) in patched.items()
    }
    if all(case["patched"] == NOT_RUN for case in cases.values()):
        return family, {"not built": cases["one picture"]["patched detail"]}
    return family, {"cases": cases, "speed-ups": _with_speedups(family, patched["unequal pictures"][0])}


def main(output: str, commit: str, *named: str) -> None:
    path = Path(output)
    path.parent.mkdir(exist_ok=True)
    entries = json.loads(path.read_text()) if path.exists() else {}
    listed = list(shrinking.architectures())
    due = [name for name in listed if (name in named if named else entries.get(name, {}).get("commit") != commit)]
    with doctor.test_bench():
        take_step(Plan("llava", ["s", "s"], is_lora=True))  # so that every fork starts with all imports done
        with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
            for count, (family, entry) in enumerate(pool.imap_unordered(_examine, due), 1):
                entries[family] = {"commit": commit} | entry
                lines = [f" {json.dumps(name)}: {json.dumps(entries[name])}" for name in listed if name in entries]
                path.with_suffix(".draft").write_text("{\n" + ",\n".join(lines) + "\n}\n")
                path.with_suffix(".draft").replace(path)
                print(f"[{count}/{len(due)}] {family}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
