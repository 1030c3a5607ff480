"""Writes the docs that come from the fault records, the matrix's results and the benchmarks."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vlfix._engine import registry
from vlfix._engine.records import Fault

from . import audit, benchmarks, charts, releases, results
from .audit import BAD, Records
from .census import page as census_page
from .environments import ROOT
from .stacks import Stack, release

_NOTICE = "<!-- Written by `make docs`. Edit the records or the results, not this page. -->"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def _releases(fault: Fault) -> str:
    return " with ".join(f"{package} `{text}`" for package, text in fault.affects.items())


def _harm(records: Records, fault: Fault) -> str:
    stacks = audit.harmed(records, fault.id)
    families = sorted({name for names in stacks.values() for name in names})
    return f"{len(stacks)} of {len(audit.usable(records))} stacks" + f", with {', '.join(families)}" * bool(families)


def _faults(records: Records) -> str:
    parts = [
        "# Faults",
        _NOTICE,
        "`vlfix status` lists those that your stack has. Each heading is an id for `only` and `skip`.",
        "A fault's kind is `wrong` (the result is wrong, perhaps silently), `crash`, `waste` (right but slow), or "
        "`guard` (the input cannot be made right, so the run stops with the cause).",
    ]
    parts.append(
        _table(
            ("Fault", "Kind", "What it does to a run"),
            [(f"[{f.id}](#{f.id})", f.kind, f.effect) for f in registry.faults()],
        )
    )
    for fault in registry.faults():
        source = registry.modules()[fault.id].removeprefix("vlfix.").replace(".", "/") + ".py"
        facts = [f"- Met when: {fault.trigger}", f"- Shown on: {_harm(records, fault)}"]
        facts += [f"- Patched on: {_releases(fault)}", f"- Fix: {fault.remedy} ([source](../{source}))"]
        facts += [f"- Upstream: {', '.join(f'<{url}>' for url in fault.upstream)}"] * bool(fault.upstream)
        parts += [f"## {fault.id}", fault.effect, "\n".join(facts)]
        if fault.errors:
            parts += ["Where stock complains, it says (sizes vary):", "\n".join(["```", *fault.errors, "```"])]
    return "\n\n".join(parts) + "\n"


def _shown(record: dict[str, Any], side: str) -> list[str]:
    return [name for name, cell in record["faults"].items() if cell[side]["verdict"] in BAD]


def _headline(records: Records) -> str:
    cells = [cell for record in audit.usable(records).values() for cell in record["faults"].values() if cell["cases"]]
    stock, patched = (sum(cell[side]["verdict"] in BAD for cell in cells) for side in ("stock", "patched"))
    silent = sum(cell["stock"]["verdict"] == "silently wrong" for cell in cells)
    transformers = {stack.transformers for stack in audit.usable(records)}
    trl = {stack.trl for stack in audit.usable(records) if stack.trl and release(stack.trl) >= (0, 20)}
    return (
        f"Across {len(transformers)} transformers releases and {len(trl)} TRL releases from 0.20, stock fails "
        f"**{stock:,}** of {len(cells):,} cells (a cell is one fault on one stack), {silent:,} of them silently. "
        f"With vlfix, **{patched}** fail."
    )


def _stack_row(stack: Stack, records: Records, hardware: list[str]) -> Sequence[object]:
    record = records[stack]
    name = f"[{stack.transformers}](../matrix/results/{stack.name}.json)"
    extra = " ".join(str(stack).split("@")[1:])
    if "faults" not in record:
        return name, stack.trl or "", "", "", "", record.get("unusable", "not run")
    on_stock, remaining = _shown(record, "stock"), _shown(record, "patched")
    machine = chr(ord("A") + hardware.index(record["hardware"]))
    return name, f"{stack.trl or ''} {extra}".strip(), machine, len(on_stock), len(remaining), ", ".join(on_stock)


def _spans(records: Records, family: str, side: str) -> str:
    gaps = {stack.transformers: gap for stack, gap in audit.distances(records, family, side).items()}
    spans = []
    for is_off, group in itertools.groupby(
        sorted(gaps, key=release), lambda version: not gaps[version] < audit.SAME_ANSWER
    ):
        versions = list(group)
        spans += [" to ".join(dict.fromkeys([versions[0], versions[-1]]))] * is_off
    return ", ".join(spans) or "none"


def _compatibility(records: Records) -> str:
    hardware = sorted({record["hardware"] for record in audit.usable(records).values()})
    stacks = sorted(records, key=lambda stack: (release(stack.transformers), release(stack.trl or "0")), reverse=True)
    answers = [
        (family, _spans(records, family, "stock"), _spans(records, family, "patched"))
        for family in audit.families(records)
    ]
    parts = [
        "# Compatibility",
        _NOTICE,
        _headline(records),
        "Search this page for your release, or run `vlfix status`. [matrix.md](matrix.md) gives the method.",
        "![Releases by faults, stock beside patched](heatmap.svg)",
        "## Releases",
        f"Produced by commit {', '.join(sorted({record['commit'] for record in records.values() if record}))}.",
        "Hardware: " + "; ".join(f"{chr(ord('A') + index)} is {name}" for index, name in enumerate(hardware)) + ".",
        _table(
            ("transformers", "TRL", "Hardware", "Stock fails", "Patched fails", "[Faults](faults.md) on stock"),
            [_stack_row(stack, records, hardware) for stack in stacks],
        ),
        "## One model, one answer",
        f"Releases on which a family's fixed checkpoint crashes, or gives log-probs {audit.SAME_ANSWER} or more from "
        "the median of all patched releases. A GRPO step is compared by its loss and its gradient.",
        _table(("Family", "Stock", "Patched"), answers),
    ]
    return "\n\n".join(parts) + "\n"


def _benchmarks(*topics: str) -> str:
    chosen = {key: result for key, result in benchmarks.load().items() if key.partition(":")[0] in topics}
    rows = [
        (row["what"], key.split()[1], row["figure"], row["target"]) for key in chosen for row in chosen[key]["rows"]
    ]
    hardware = "; ".join(sorted({result["hardware"] for result in chosen.values()}))
    return f"{_table(('What', 'Stack', 'Measured', 'Target'), rows)}\n\nHardware: {hardware}."


def _filled(path: Path, **blocks: str) -> str:
    """The page, with the text between each `<!-- name -->` and `<!-- end -->` replaced."""
    pattern = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}{blocks[match[2]]}\n{match[3]}", path.read_text())


def pages() -> dict[Path, str]:
    records, docs = {stack: results.load(stack) for stack in releases.listed()}, ROOT / "docs"
    learning = next(result for key, result in benchmarks.load().items() if key.startswith("learning"))
    topics = ("startup", "positions", "steps", "rollouts", "learning", "resuming")
    tables = {topic: _benchmarks(topic) for topic in topics}
    return {
        docs / "faults.md": _faults(records),
        docs / "models.md": census_page.page(_table, _NOTICE),
        docs / "compatibility.md": _compatibility(records),
        docs / "heatmap.svg": charts.heat_map(records, [fault.id for fault in registry.faults()]),
        docs / "reward.svg": charts.rewards(*(row["curve"] for row in learning["rows"])),
        docs / "benchmarks.md": _filled(docs / "benchmarks.md", **tables),
        docs / "verify.md": _filled(docs / "verify.md", alarms=_benchmarks("alarms")),
        docs / "vllm.md": _filled(docs / "vllm.md", measured=_benchmarks("vllm_rollouts")),
        ROOT / "README.md": _filled(ROOT / "README.md", headline=_headline(records)),
    }


def publish() -> int:
    for path, text in pages().items():
        path.write_text(text)
    problems = audit.problems({stack: results.load(stack) for stack in releases.listed()})
    print("\n".join(problems) or "The results and the registry agree.")
    return int(bool(problems))
