"""`measured.json`: the part of the results that `vlfix status --model` needs, and so ships in the wheel."""

import json
from collections import defaultdict

from vlfix._advice.measured import ANY_FAMILY, stack_name
from vlfix._engine import registry
from vlfix._engine.records import Fault
from vlfix._engine.releases import matches
from vlfix._lab.verdicts import BAD, OK

from . import audit, census
from .census import page


def _spared(records: audit.Records, fault: Fault) -> dict[str, str]:
    """Several stacks may share a name here, and harm on any of them counts."""
    right, harmed = defaultdict(set), defaultdict(set)
    for stack, record in audit.usable(records).items():
        if (cell := record["faults"].get(fault.id)) and matches(fault.affects, stack.versions):
            name = stack_name(stack.versions, with_trl="trl" in fault.affects)
            is_bad = cell["stock"]["verdict"] in BAD
            for family in cell.get("spared", []) + [ANY_FAMILY] * (cell["stock"]["verdict"] == OK):
                right[family].add(name)
            for family in cell["families"] + [ANY_FAMILY] * is_bad:
                harmed[family].add(name)
    return {family: " ".join(sorted(names)) for family in sorted(right) if (names := right[family] - harmed[family])}


def text(records: audit.Records) -> str:
    spared = {fault.id: _spared(records, fault) for fault in registry.faults() if fault.kind != "speed-up"}
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for stack, entries in page.results().items():
        for family, entry in entries.items():
            if "cases" in entry:
                families[family][stack] = census.verdict(entry, "patched")
    found = {"spared": {name: own for name, own in spared.items() if own}, "families": dict(sorted(families.items()))}
    return json.dumps(found, indent=1) + "\n"
