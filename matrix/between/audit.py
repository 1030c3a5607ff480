"""Where a release differs from the others."""

import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from vlfix._lab.verdicts import RIGHT, WRONG

from ..audit import SAME_ANSWER
from . import Entries

_JUDGED_BY = {"saved weights": "log probs", "load adapter": "saved adapters"}
"""Another way of loading must give the same log-probs."""


class Difference(NamedTuple):
    family: str
    figure: str
    stack: str
    detail: str
    is_silent: bool = False


def _figures(entry: dict[str, Any], side: str) -> dict[str, Any]:
    found = entry["patched"] | entry[side]
    if advantages := entry.get("step", {}).get("advantages", {}).get(side):
        found["advantages"] = advantages
    return {name: value for name, value in found.items() if name != "names"}


def _usual(results: dict[str, Entries], family: str, figure: str) -> list[float]:
    """The median of all patched releases."""
    found = [_figures(entries[family], "patched").get(figure) for entries in results.values() if family in entries]
    columns = zip(*(each for each in found if isinstance(each, list)), strict=True)
    return [statistics.median(filter(math.isfinite, column)) for column in columns]


def differences(results: dict[str, Entries], side: str) -> Iterator[Difference]:
    for stack, entries in results.items():
        for family, entry in entries.items():
            for figure, value in _figures(entry, side).items():
                if isinstance(value, str):
                    yield Difference(family, figure, stack, value)
                    continue
                usual = _usual(results, family, _JUDGED_BY.get(figure, figure))
                gaps = [abs(one - other) for one, other in zip(value, usual, strict=True)]
                if not all(gap < SAME_ANSWER for gap in gaps):
                    yield Difference(family, figure, stack, f"off by {max(gaps):.1g}", is_silent=True)
            if (step := entry.get("step")) and step[side] != RIGHT:
                detail = f"{step[side]}: {step.get(f'{side} detail')}"
                yield Difference(family, "a GRPO step", stack, detail, is_silent=step[side] == WRONG)


def problems(results: dict[str, Entries]) -> list[str]:
    found = [f"{each.stack}: {each.family}, {each.figure}: {each.detail}" for each in differences(results, "patched")]
    for stack, entries in results.items():
        for family, entry in entries.items():
            if entry.get("step", {}).get("same bits") is False:
                found.append(f"{stack}: {family}'s step is right on stock, and differs with vlfix")
            if any(entry["patched"]["names"].get(kind) != own for kind, own in entry["stock"].get("names", {}).items()):
                found.append(f"{stack}: {family} saves other names with vlfix")
    return found
