"""docs/compatibility.md: the probes' cells on each stack."""

from collections.abc import Sequence

from vlfix._lab.verdicts import BAD, NOT_RUN

from .. import plan, store
from ..cells import STOCK
from ..stacks import Stack, listed
from ..store import Evidence
from . import headline
from .faults import without_speedups
from .markdown import NOTICE, table


def _row(stack: Stack, evidence: Evidence, standings: headline.Standings) -> Sequence[object]:
    cells = [plan.probe(evidence[stack], fault.id, STOCK) for fault in without_speedups()]
    on_stock = [cell.subject for cell in cells if cell and cell.verdict in BAD]
    met = headline.reachable(stack, evidence[stack])
    found = [NOT_RUN if word == headline.STALE else word for word in standings[stack].values()]
    counts = [found.count(word) for word in (headline.RAN, headline.INFERRED, NOT_RUN, headline.FAILS)]
    return (
        f"[{stack.transformers}](../matrix/results/{store.path_of(stack).name})",
        " ".join([stack.trl or "", *str(stack).split("@")[1:]]).strip(),
        f"{len(on_stock)} ({len(met)})",
        *counts,
        ", ".join(f"**{fault}**" if fault in met else fault for fault in on_stock),
    )


def page(evidence: Evidence) -> str:
    standings = headline.standings(evidence)
    hardware = sorted({cell.hardware for cells in evidence.values() for cell in cells.values()})
    counts = ("Stock fails", "Right, run", "Right, inferred", "Not run", "Wrong")
    stacks = sorted(listed(), key=lambda stack: stack.order, reverse=True)
    parts = [
        "# Compatibility",
        NOTICE,
        "Search this page for your release, or run `vlfix status`. [matrix.md](matrix.md) gives the method. The faults "
        "that a stock GRPO run with ordinary settings can meet are in bold, and counted in brackets. The next four "
        "columns count the fixes that the stack gets, by their probes with vlfix.",
        "![Releases by faults, stock beside patched](heatmap.svg)",
        f"Hardware: {'; '.join(hardware)}.",
        table(
            ("transformers", "TRL", *counts, "[Faults](faults.md) on stock"),
            [_row(stack, evidence, standings) for stack in stacks],
        ),
    ]
    return "\n\n".join(parts) + "\n"
