"""The README's figures. They count only what a stock GRPO run with ordinary settings can meet."""

from typing import Any

from vlfix._advice.harms import meets_a_stock_run
from vlfix._engine import registry
from vlfix._lab.verdicts import BAD, NOT_RUN, RIGHT, WRONG

from . import audit, census, provenance
from .audit import Records
from .census import page as census_page
from .markdown import table
from .stacks import Stack, release

_POPULAR = {
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "gemma3": "Gemma3",
    "smolvlm": "SmolVLM",
    "llava": "LLaVA",
    "internvl": "InternVL",
}
_ONE_IMAGE_A_ROW = ("one image", "unequal images")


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
    wrong = sum(cell["patched"]["verdict"] in BAD for record in usable.values() for cell in record["faults"].values())
    current = sum(map(provenance.is_current, usable.values()))
    earlier = f" Of those, {current} have run on the present code, and the others on an earlier commit."
    return (
        f"A stock GRPO run with ordinary settings can meet **{len(met)} faults, {len(silent)} of them silent**, over "
        f"{len({stack.trl for stack in stacks})} TRL releases from 0.20. The newest stack, transformers "
        f"{newest.transformers} with TRL {newest.trl}, still has **{len(left)}, {len(left_silent)} of them silent**. "
        "Most touch only some families, or need vLLM, several GPUs or a resume.\n\n"
        f"Counted apart: {len(others) - guards - wastes} faults that only other code or unusual settings reach, "
        f"{guards} guards against inputs that cannot be made right, and {wastes} wastes of time. With vlfix, "
        f"**{wrong}** of all these show, on {len(usable)} stacks that cover "
        f"{len({stack.transformers for stack in usable})} transformers releases." + earlier * (current < len(usable))
    )


def by_stack(records: Records) -> str:
    rows = []
    for stack, entries in zip(census.STACKS, census_page.results().values(), strict=True):
        met, silent = _on(records, _with_and_without_vllm(records, stack))
        built = {family: entry for family, entry in entries.items() if "cases" in entry}
        plain = [
            family
            for family, entry in built.items()
            if any(entry["cases"][name]["stock"] not in (RIGHT, NOT_RUN) for name in _ONE_IMAGE_A_ROW)
        ]
        stock, patched = (
            sum(census.verdict(entry, side) != RIGHT for entry in built.values()) for side in ("stock", "patched")
        )
        named = ", ".join(name for family, name in _POPULAR.items() if family in plain)
        failing = f"{len(plain)} of {len(built)}" + f", such as {named}" * bool(named)
        rows.append((f"{stack.transformers}, {stack.trl}", f"{len(met)} ({len(silent)})", failing, stock, patched))
    header = ("transformers, TRL", "Faults (silent)", "Families that fail on stock, with one image a row")
    is_current = all(provenance.is_current(*census.load(stack).values()) for stack in census.STACKS)
    earlier = "\n\nSome of these results are from an earlier commit, and have not been repeated on the present code."
    return table((*header, "If rows may have several, or none", "With vlfix"), rows) + earlier * (not is_current)
