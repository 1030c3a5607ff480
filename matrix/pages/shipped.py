"""`measured.json`: the part of the results that `vlfix status --model` needs, and so ships in the wheel."""

import json
from collections import defaultdict

from vlfix._advice.measured import ANY_FAMILY, stack_name
from vlfix._engine import registry
from vlfix._engine.records import Fault
from vlfix._engine.releases import matches
from vlfix._lab.verdicts import BAD, RIGHT

from .. import plan
from ..cells import PATCHED, STOCK
from ..store import Evidence
from . import census


def _spared(evidence: Evidence, fault: Fault) -> dict[str, str]:
    """Several stacks may share a name here, and harm on any of them counts."""
    right, harmed = defaultdict(set), defaultdict(set)
    for stack, cells in evidence.items():
        if (cell := plan.probe(cells, fault.id, STOCK)) and matches(fault.affects, stack.versions):
            name = stack_name(stack.versions, with_trl="trl" in fault.affects)
            for family in cell.facts.get("spared", []) + ([ANY_FAMILY] if cell.verdict == RIGHT else []):
                right[family].add(name)
            for family in cell.facts.get("harmed", []) + ([ANY_FAMILY] if cell.verdict in BAD else []):
                harmed[family].add(name)
    return {family: " ".join(sorted(names)) for family in sorted(right) if (names := right[family] - harmed[family])}


def text(evidence: Evidence) -> str:
    spared = {fault.id: _spared(evidence, fault) for fault in registry.faults() if fault.kind != "speed-up"}
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for stack, steps in census.of_part(evidence, census.PLAIN).items():
        for family, cases in steps.items():
            families[family][str(stack)] = census.worst(stack, cases, PATCHED)
    found = {
        "spared": {name: each for name, each in spared.items() if each},
        "families": dict(sorted(families.items())),
    }
    return json.dumps(found, indent=1) + "\n"
