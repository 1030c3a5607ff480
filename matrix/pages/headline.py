"""The README's figures: the faults that a stock GRPO run can meet, and the cells that ran or were inferred."""

import collections

from vlfix._advice.harms import meets_a_stock_run
from vlfix._engine import registry
from vlfix._engine.releases import matches
from vlfix._lab.verdicts import BAD, NOT_RUN, RIGHT, WRONG

from .. import audit, plan, store
from ..cells import PATCHED, STOCK, Cell
from ..kinds import PROBES, RUNS, SETUP, STEPS, WEIGHTS
from ..stacks import NEWEST, Stack, listed, release
from ..store import Cells, Evidence
from .markdown import table

RAN, INFERRED, STOPS, FAILS, STALE = "ran", "inferred", "stops", "fails", "stale"
Standings = dict[Stack, dict[str, str]]
_KINDS = {
    PROBES: "A fix's [probe](docs/compatibility.md), on each stack that gets the fix",
    SETUP: "Every fix binds, and `vlfix.json` is written and read",
    STEPS: "A training step of [each architecture](docs/models.md)",
    WEIGHTS: "[The same weights](docs/releases.md) on each minor release",
    RUNS: "A [generated run](docs/runs.md)",
}


def _takes_images(stack: Stack) -> bool:
    return bool(stack.trl and release(stack.trl) >= (0, 20))


def reachable(stack: Stack, cells: Cells) -> dict[str, bool]:
    """Returns each fault that stock shows here and that a stock run can meet, and whether it is silent."""
    faults = [fault for fault in registry.faults() if fault.kind in ("wrong", "crash") and _takes_images(stack)]
    found = [plan.probe(cells, fault.id, STOCK) for fault in faults if meets_a_stock_run(fault, stack.versions)]
    return {cell.subject: cell.verdict == WRONG for cell in found if cell and cell.verdict in BAD}


def _on(evidence: Evidence, stacks: list[Stack]) -> tuple[set[str], set[str]]:
    """Returns the reachable faults, and the silent ones among them."""
    found = [pair for stack in stacks for pair in reachable(stack, evidence[stack]).items()]
    return {name for name, _ in found}, {name for name, is_silent in found if is_silent}


def _standing(cell: Cell | None, cells: Cells) -> str:
    if cell is None:
        return NOT_RUN
    if not plan.is_current(cell):
        return STALE
    if audit.complaint(cell, cells):
        return FAILS
    return {RIGHT: RAN if cells.get(cell.key) is cell else INFERRED, NOT_RUN: NOT_RUN}.get(cell.verdict, STOPS)


def standings(evidence: Evidence) -> Standings:
    """Returns that of each fix on each stack that gets it."""
    found = plan.with_vlfix(evidence)
    due = {s: [fault.id for fault in plan.faults_of(s) if matches(fault.affects, s.versions)] for s in evidence}
    return {s: {name: _standing(found.get((s, name)), evidence[s]) for name in names} for s, names in due.items()}


def _counts(evidence: Evidence) -> str:
    counts = {kind: collections.Counter[str]() for kind in _KINDS}
    counts[PROBES].update(word for words in standings(evidence).values() for word in words.values())
    for kind in counts.keys() - {PROBES}:
        for cells in evidence.values():
            counts[kind].update(_standing(cell, cells) for cell in store.of_kind(cells, kind, PATCHED))
    columns = {RAN: "Right, run", INFERRED: "Right, inferred", STOPS: "Stop where stock fails", FAILS: "Wrong"}
    columns |= {NOT_RUN: "Not run"} | ({STALE: "Due again"} if any(each[STALE] for each in counts.values()) else {})
    rows = [(name, *(f"{counts[kind][word]:,}" for word in columns)) for kind, name in _KINDS.items()]
    return table(("Cells, with vlfix", *columns.values()), rows)


def _faults(evidence: Evidence) -> str:
    stacks = list(filter(_takes_images, listed()))
    newest = [stack for stack in stacks if stack.order == NEWEST.order]  # also with DeepSpeed or vLLM
    (met, silent), (left, left_silent) = _on(evidence, stacks), _on(evidence, newest)
    others = [fault.kind for fault in registry.faults() if fault.id not in met and fault.kind != "speed-up"]
    guards, wastes = others.count("guard"), others.count("waste")
    return (
        f"Over {len({stack.trl for stack in stacks})} TRL releases from 0.20, we know **{len(met)} faults, "
        f"{len(silent)} of them silent**, that a stock GRPO run with ordinary settings can meet. The newest stack, "
        f"transformers {NEWEST.transformers} with TRL {NEWEST.trl}, still has **{len(left)}, {len(left_silent)} of "
        "them silent**. No one run meets them all: most touch only some families, or need vLLM, several GPUs or a "
        "resume.\n\n"
        f"Counted apart: {len(others) - guards - wastes} faults that only other code or unusual settings reach, "
        f"{guards} guards against inputs that cannot be made right, and {wastes} wastes of time."
    )


def summary(evidence: Evidence) -> str:
    stacks, due = listed(), sum(map(len, plan.due(evidence).values()))
    with_images = {stack.transformers for stack in stacks if _takes_images(stack)}
    state = (
        f"{due:,} tasks have yet to run on the present code. A cell that is due again passed before the library's "
        "last edit, and the other tables still show it."
        if due
        else "Every cell with vlfix comes from the present code."
    )
    return (
        f"{_faults(evidence)}\n\nThe evidence has {len(stacks)} stacks that cover "
        f"{len({stack.transformers for stack in stacks})} transformers releases. {len(with_images)} of those ran with "
        f"a TRL that takes images; on the others, only the fixes in the models were run. {state}\n\n"
        f"{_counts(evidence)}\n\nAn inferred cell ran on another stack of its [class](docs/matrix.md#classes). A cell "
        "is not run where its stack or its family cannot take the case, or where it has never run."
    )


def seconds(evidence: Evidence) -> str:
    rows = []
    for kind in _KINDS:
        sides = [[c for cells in evidence.values() for c in store.of_kind(cells, kind, s)] for s in (STOCK, PATCHED)]
        rows.append((kind, *(f"{len(cells):,} in {sum(c.seconds for c in cells) / 60:.0f} minutes" for cells in sides)))
    return table(("Kind", "Stock's cells", "Patched cells"), rows)
