"""The census: a GRPO step on every architecture in transformers' own mapping, stock and patched."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlfix._lab.verdicts import BEST_TO_WORST, CRASH, REFUSED, RIGHT, WRONG

from .. import environments
from ..stacks import Stack

STACKS = tuple(map(Stack.parse, ("5.27.1+1.21.0", "5.27.1+1.20.0", "5.17.0+1.10.0", "4.57.6+0.24.0", "4.53.2+0.20.0")))
SAME_GRADIENT = 1e-5
PARTS = ("speed-ups", "rules", "tools", "stored", "offline")
"""What an entry holds beside its plain cases. Each can be run again by itself."""
POPULAR = {
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_5": "Qwen3.5",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "smolvlm": "SmolVLM",
    "internvl": "InternVL",
    "llava": "LLaVA",
}
_WITH_A_SPLIT_TOWER = "3B on 8 GPUs"
EXTRAS = ("timm", "scipy", "bitsandbytes")
"""Some towers need the first two."""
NEED_MORE_PACKAGES = ("fast_vlm", "gemma3n", "perception_lm")
"""Their towers come from timm."""


@dataclass(frozen=True)
class Limit:
    """Cases that vlfix may leave unfinished. Any other refusal or crash fails the census."""

    family: str | None
    cases: tuple[str, ...]
    verdict: str
    words: str
    """What the error must say."""
    trl: str | None = None


LIMITS = (
    Limit(None, ("several images", "a text-only row"), REFUSED, "TRL 0.20.0 ignores the `images` column", "0.20.0"),
    Limit("blip-2", ("several images",), REFUSED, "room for one image"),
    Limit("blip-2", ("several images",), CRASH, "missing 1 required positional argument: 'pixel_values'", "0.20.0"),
    Limit("perception_lm", ("unequal images",), CRASH, "inhomogeneous shape"),
    Limit("perception_lm", ("unequal images", "a text-only row"), CRASH, "stack expects each tensor to be equal size"),
    Limit("mllama", ("a text-only row",), REFUSED, "gives a row with none another result"),
    Limit("molmo3", ("a text-only row",), REFUSED, "gives a row with none another result"),
)


def path_of(stack: Stack) -> Path:
    return Path(__file__).with_name("results") / f"{stack.name}.json"


def load(stack: Stack) -> dict[str, Any]:
    return json.loads(path_of(stack).read_text()) if path_of(stack).exists() else {}


def verdict(entry: dict[str, Any], side: str) -> str:
    """The worst of a family's cases."""
    verdicts = [case[side] for case in entry["cases"].values()]
    return max(verdicts, key=BEST_TO_WORST.index)


def _is_known_limit(stack: Stack, family: str, name: str, case: dict[str, Any]) -> bool:
    return any(
        limit.family in (family, None)
        and name in limit.cases
        and limit.trl in (stack.trl, None)
        and limit.verdict == case["patched"]
        and limit.words in case["patched detail"]
        for limit in LIMITS
    )


def _problem_of(stack: Stack, family: str, name: str, case: dict[str, Any]) -> str | None:
    if case["patched"] == WRONG:
        return "is silently wrong after patching"
    if case["stock"] == RIGHT and not case.get("same bits"):
        return "is right on stock, and differs with vlfix"
    if case["stock"] == RIGHT and not case.get("same batch"):
        return "is right on stock, and vlfix replaces the pixels in its batch"
    if case["patched"] in (REFUSED, CRASH) and not _is_known_limit(stack, family, name, case):
        return f"ends with an error that is no known limit: {case['patched detail']}"
    alarmed = [side for side, checks in case["verify"].items() if checks and case[side] == RIGHT]
    return f"is right {alarmed[0]}, and verify stops it" if alarmed else None


def _problem_elsewhere(family: str, name: str, case: dict[str, Any]) -> str | None:
    """Judges a step of one of the other parts. Outside the popular families, a model's own crash may stay."""
    if case["patched"] == WRONG:
        return "is silently wrong after patching"
    if case.get("stock") == RIGHT and not case.get("same bits"):
        return "is right on stock, and differs with vlfix"
    if family in POPULAR and case["patched"] == CRASH and name != _WITH_A_SPLIT_TOWER:
        return f"crashes: {case['patched detail']}"
    is_an_alarm = family in POPULAR and case["patched"] == RIGHT and case.get("verify")
    return "is right, and verify stops it" if is_an_alarm else None


def problems(stack: Stack, entries: dict[str, Any]) -> list[str]:
    found = []
    for family, entry in entries.items():
        for name, case in entry.get("cases", {}).items():
            if problem := _problem_of(stack, family, name, case):
                found.append(f"{stack}: {family}, {name}, {problem}")
        for name, case in [pair for part in PARTS[1:] for pair in entry.get(part, {}).items()]:
            if problem := _problem_elsewhere(family, name, case):
                found.append(f"{stack}: {family}, {name}, {problem}")
        if not (shared := entry.get("speed-ups")) or entry["cases"]["unequal images"]["patched"] != RIGHT:
            continue
        if shared["verdict"] != RIGHT or not shared["gradient"] <= SAME_GRADIENT or shared["verify"]:
            found.append(f"{stack}: {family} gives another result with the speed-ups")
    return found


def run(stacks: Sequence[Stack], families: Sequence[str], parts: Sequence[str] = ()) -> int:
    for stack in stacks or STACKS:
        python = environments.build(stack, EXTRAS)
        command = [str(python), "-m", "matrix.census.cell", str(path_of(stack)), " ".join(parts), *families]
        print(f"The census on {stack}", flush=True)
        subprocess.run(command, env=environments.variables(), check=True)
    found = [problem for stack in stacks or STACKS for problem in problems(stack, load(stack))]
    print("\n".join(found) or "None is silently wrong, and none is harmed.")
    return int(bool(found))
