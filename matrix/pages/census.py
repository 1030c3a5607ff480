"""The census's cells, sorted by part, family and case."""

from vlfix._lab.verdicts import BEST_TO_WORST, REFUSED

from .. import stacks
from ..cells import PATCHED, Cell
from ..kinds import STEPS
from ..stacks import Stack, release
from ..store import Evidence

PLAIN = "GRPO"
Sides = dict[str, Cell]
Cases = dict[str, Sides]
Part = dict[Stack, dict[str, Cases]]


def of_part(evidence: Evidence, part: str) -> Part:
    found: Part = {stack: {} for stack in stacks.of_the_census()}
    for stack, families in found.items():
        for cell in evidence[stack].values():
            its_part, _, case = cell.case.partition(": ")
            if (cell.kind, its_part) == (STEPS, part):
                families.setdefault(cell.subject, {}).setdefault(case, {})[cell.side] = cell
    return found


def possible(stack: Stack, cases: Cases) -> Cases:
    """Leaves out what is refused since TRL takes exactly one image a row, as it does before 0.24."""
    takes_lists = release(stack.trl or "0") >= (0, 24)
    refused = {name for name, sides in cases.items() if sides[PATCHED].verdict == REFUSED}
    return {n: s for n, s in cases.items() if takes_lists or n not in refused or "TRL 0." not in s[PATCHED].detail}


def worst(stack: Stack, cases: Cases, side: str) -> str:
    return max((sides[side].verdict for sides in possible(stack, cases).values()), key=BEST_TO_WORST.index)
