"""Runs inside a stack: `python -m matrix.census.cell OUTPUT COMMIT [FAMILY ...]`. It goes on where it stopped."""

import json
import multiprocessing
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import vlfix
from vlfix._lab import doctor, shrinking
from vlfix._lab.case import TOLERANCE, Unavailable, gap
from vlfix._lab.steps.alone import checked_reference
from vlfix._lab.steps.judge import compare
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import Recorded, take_step

from . import CRASH, NOT_RUN, REFUSED, RIGHT, WRONG

CASES: dict[str, dict[str, Any]] = {
    "one picture": {"rows": ["s", "s"], "has_one_question": True},
    "unequal pictures": {"rows": ["s", "w"], "is_reentrant": True},
    "several pictures": {"rows": ["sw", "t"], "is_lora": True, "has_reference": True},
    "a text-only row": {"rows": ["w", "-", "s"], "is_lora": True, "is_reentrant": True},
}


def _brief(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
    return re.sub(r"(/[\w.@+-]+){2,}", "...", " ".join(text.split()))[:160]


@dataclass(frozen=True)
class _Outcome:
    verdict: str
    detail: str = ""
    seen: Recorded | None = None


def _outcome(plan: Plan) -> _Outcome:
    try:
        reference = checked_reference(plan)
        seen = take_step(plan)
        gaps = compare(plan, seen, reference)
    except Unavailable as reason:
        return _Outcome(NOT_RUN, _brief(reason))
    except Exception as error:
        return _Outcome(REFUSED if str(error).startswith("vlfix:") else CRASH, _brief(error))
    if gaps.worst < TOLERANCE:
        return _Outcome(RIGHT, seen=seen)
    return _Outcome(WRONG, f"loss {gaps.loss:.1g}, rollout {gaps.rollout:.1g}, gradient {gaps.gradient:.1g}")


def _are_equal(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return one.keys() == other.keys() and all(value.equal(other[key]) for key, value in one.items())


def _case(stock: _Outcome, patched: _Outcome) -> dict[str, Any]:
    case: dict[str, Any] = {}
    if (before := stock.seen) and (after := patched.seen):
        moved = max(gap(logps, after.loss[draw]) for draw, logps in before.loss.items())
        if moved >= TOLERANCE:
            stock = _Outcome(WRONG, f"consistent with itself, but {moved:.1g} from the mended model")
        else:  # the two modes of checkpointing add gradients up in different orders
            is_same = before.was_reentrant != after.was_reentrant or _are_equal(before.gradient, after.gradient)
            case["same bits"] = is_same and _are_equal(before.loss, after.loss)
    sides = {"stock": stock, "patched": patched}
    details = {f"{side} detail": outcome.detail for side, outcome in sides.items() if outcome.detail}
    return {side: outcome.verdict for side, outcome in sides.items()} | case | details


def _examine(family: str) -> tuple[str, dict[str, Any]]:
    try:
        shrinking.tiny(family)
    except Exception as error:
        return family, {"not built": _brief(error)}
    stock = {name: _outcome(Plan(family, **own)) for name, own in CASES.items()}
    vlfix.apply(strict=True)
    cases = {name: _case(stock[name], _outcome(Plan(family, **own))) for name, own in CASES.items()}
    if all(case["patched"] == NOT_RUN for case in cases.values()):
        return family, {"not built": cases["one picture"]["patched detail"]}
    return family, {"cases": cases}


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
