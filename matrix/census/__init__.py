"""The census: a GRPO step on every architecture in transformers' own mapping, stock and patched."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import environments
from ..stacks import Stack

STACKS = tuple(map(Stack.parse, ("5.27.1+1.20.0", "5.17.0+1.10.0", "4.57.6+0.24.0", "4.53.2+0.20.0")))
SAME_GRADIENT = 1e-5
RIGHT, REFUSED, CRASH, WRONG, NOT_RUN = "right", "refused", "crash", "silently wrong", "not run"


def path_of(stack: Stack) -> Path:
    return Path(__file__).with_name("results") / f"{stack.name}.json"


def load(stack: Stack) -> dict[str, Any]:
    return json.loads(path_of(stack).read_text()) if path_of(stack).exists() else {}


def verdict(entry: dict[str, Any], side: str) -> str:
    """The worst of a family's cases."""
    verdicts = [case[side] for case in entry["cases"].values()]
    return max(verdicts, key=(NOT_RUN, RIGHT, REFUSED, CRASH, WRONG).index)


def problems(stack: Stack) -> list[str]:
    found = []
    for family, entry in load(stack).items():
        for name, case in entry.get("cases", {}).items():
            if case["patched"] == WRONG:
                found.append(f"{stack}: {family}, {name}, is silently wrong after patching")
            elif case["stock"] == RIGHT and not case.get("same bits"):
                found.append(f"{stack}: {family}, {name}, is right on stock, and differs with vlfix")
            alarmed = [side for side, checks in case["verify"].items() if checks and case[side] == RIGHT]
            found += [f"{stack}: {family}, {name}, is right {side}, and verify stops it" for side in alarmed]
        if "cases" in entry and entry["cases"]["unequal pictures"]["patched"] == RIGHT:
            shared = entry["speed-ups"]
            if shared["verdict"] != RIGHT or shared["gradient"] > SAME_GRADIENT or shared["verify"]:
                found.append(f"{stack}: {family} gives another result with the speed-ups")
    return found


def run(stacks: Sequence[Stack], families: Sequence[str], commit: str) -> int:
    for stack in stacks or STACKS:
        python = environments.build(stack, ("timm", "scipy"))  # some towers need them
        command = [str(python), "-m", "matrix.census.cell", str(path_of(stack)), commit, *families]
        print(f"The census on {stack}", flush=True)
        subprocess.run(command, env=environments.variables(), check=True)
    found = [problem for stack in stacks or STACKS for problem in problems(stack)]
    print("\n".join(found) or "None is silently wrong, and none is harmed.")
    return int(bool(found))
