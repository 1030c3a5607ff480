"""The README's figures. They count only what a stock GRPO run with ordinary settings can meet."""

from typing import Any

from vlfix._advice.harms import meets_a_stock_run
from vlfix._engine import registry
from vlfix._lab.verdicts import BAD, NOT_RUN, WRONG

from . import audit, provenance
from .audit import Records
from .stacks import Stack, release


def _takes_images(stack: Stack) -> bool:
    return bool(stack.trl and release(stack.trl) >= (0, 20))


def reachable(stack: Stack, record: dict[str, Any]) -> dict[str, bool]:
    """Each fault that stock shows here and that a stock run can meet, and whether it is silent."""
    faults = [fault for fault in registry.faults() if fault.kind in ("wrong", "crash") and _takes_images(stack)]
    cells = {fault.id: record["faults"].get(fault.id) for fault in faults if meets_a_stock_run(fault, stack.versions)}
    verdicts = {name: cell["stock"]["verdict"] for name, cell in cells.items() if cell}
    return {name: verdict == WRONG for name, verdict in verdicts.items() if verdict in BAD}


def _on(records: Records, stacks: list[Stack]) -> tuple[set[str], set[str]]:
    """The reachable faults, and the silent ones among them."""
    found = [pair for stack in stacks for pair in reachable(stack, records[stack]).items()]
    return {name for name, _ in found}, {name for name, is_silent in found if is_silent}


def _with_and_without_vllm(records: Records, like: Stack) -> list[Stack]:
    return [
        stack for stack in audit.usable(records) if (stack.transformers, stack.trl) == (like.transformers, like.trl)
    ]


def summary(records: Records) -> str:
    usable = audit.usable(records)
    stacks = list(filter(_takes_images, usable))
    newest = max(stacks, key=lambda stack: (release(stack.transformers), release(stack.trl or "0")))
    (met, silent), (left, left_silent) = _on(records, stacks), _on(records, _with_and_without_vllm(records, newest))
    others = [fault.kind for fault in registry.faults() if fault.id not in met and fault.kind != "speed-up"]
    guards, wastes = others.count("guard"), others.count("waste")
    cells = [verdict for pair in usable.items() for verdict in audit.due_cells(*pair).values()]
    wrong, not_run = sum(verdict in BAD for verdict in cells), cells.count(NOT_RUN)
    current = sum(map(provenance.is_current, usable.values()))
    earlier = f" {current} stacks have run on the present code, and the others on an earlier commit."
    return (
        f"Over {len({stack.trl for stack in stacks})} TRL releases from 0.20, we know **{len(met)} faults, "
        f"{len(silent)} of them silent**, that a stock GRPO run with ordinary settings can meet. The newest stack, "
        f"transformers {newest.transformers} with TRL {newest.trl}, still has **{len(left)}, {len(left_silent)} of "
        "them silent**. No one run meets them all: most touch only some families, or need vLLM, several GPUs or a "
        "resume.\n\n"
        f"Counted apart: {len(others) - guards - wastes} faults that only other code or unusual settings reach, "
        f"{guards} guards against inputs that cannot be made right, and {wastes} wastes of time.\n\n"
        f"The matrix has {len(usable)} stacks that cover {len({stack.transformers for stack in usable})} transformers "
        f"releases, and a cell for each fix on each stack that gets it. Of those {len(cells):,} cells, "
        f"**{len(cells) - wrong - not_run:,} are right with vlfix, {wrong} are wrong, and {not_run:,} have not been "
        "run**. "
        f"{len({stack.transformers for stack in stacks})} of those releases ran with a TRL that takes images; on the "
        "others, only the fixes in the models were run." + earlier * (current < len(usable))
    )
