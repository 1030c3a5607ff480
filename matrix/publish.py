"""Writes the docs that come from the fault records, the matrix's results and the benchmarks."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlfix._engine import registry
from vlfix._engine.records import Fault
from vlfix._lab.verdicts import BAD, NOT_RUN

from . import audit, benchmarks, between, census, charts, headline, provenance, releases, results, shipped
from .audit import Records
from .between import page as between_page
from .census import page as census_page
from .environments import ROOT
from .markdown import NOTICE, filled, table
from .stacks import Stack, release


def _without_speedups() -> list[Fault]:
    return [fault for fault in registry.faults() if fault.kind != "speed-up"]


def _releases(fault: Fault) -> str:
    return " with ".join(f"{package} `{text}`" for package, text in fault.affects.items())


def _harm(records: Records, fault: Fault) -> str:
    stacks = audit.harmed(records, fault.id)
    families = sorted({name for names in stacks.values() for name in names})
    probed = sum(fault.id in record["faults"] for record in audit.usable(records).values())
    return f"{len(stacks)} of the {probed} stacks on which it was probed" + f", with {', '.join(families)}" * bool(
        families
    )


def _reach(fault: Fault) -> list[str]:
    if not fault.stock_runs:
        return ["- A stock GRPO run with ordinary settings does not meet it."]
    spans = [" with ".join(f"{package} `{text}`" for package, text in each.items()) for each in fault.stock_runs]
    return [f"- A stock GRPO run meets it only on {', or on '.join(spans)}."] * all(spans)


def _faults(records: Records) -> str:
    parts = [
        "# Faults",
        NOTICE,
        "`vlfix status --model PATH` lists those that harm your model. Each heading is an id for `only` and `skip`.",
        "A fault's kind is `wrong` (the result is wrong, perhaps silently), `crash`, `waste` (right but slow), or "
        "`guard` (the input cannot be made right, so the run stops with the cause).",
    ]
    parts.append(
        table(
            ("Fault", "Kind", "What it does to a run"),
            [(f"[{f.id}](#{f.id})", f.kind, f.effect) for f in _without_speedups()],
        )
    )
    for fault in _without_speedups():
        source = registry.modules()[fault.id].removeprefix("vlfix.").replace(".", "/") + ".py"
        facts = [f"- Met when: {fault.trigger}", *_reach(fault), f"- Shown on: {_harm(records, fault)}"]
        facts += [f"- Patched on: {_releases(fault)}", f"- Fix: {fault.remedy} ([source](../{source}))"]
        facts += [f"- Upstream: {', '.join(f'<{url}>' for url in fault.upstream)}"] * bool(fault.upstream)
        parts += [f"## {fault.id}", fault.effect, "\n".join(facts)]
        if fault.errors:
            texts = dict.fromkeys(map(str, fault.errors))
            parts += ["Where stock complains, it says (sizes vary):", "\n".join(["```", *texts, "```"])]
    return "\n\n".join(parts) + "\n"


def _shown(record: dict[str, Any], side: str) -> list[str]:
    cells = {fault.id: record["faults"].get(fault.id) for fault in _without_speedups()}
    return [name for name, cell in cells.items() if cell and cell[side]["verdict"] in BAD]


def _stack_row(stack: Stack, records: Records, hardware: list[str]) -> Sequence[object]:
    record = records[stack]
    name = f"[{stack.transformers}](../matrix/results/{stack.name}.json)"
    extra = " ".join(str(stack).split("@")[1:])
    if "faults" not in record:
        return name, stack.trl or "", "", "", "", "", "", record.get("unusable", "not run")
    on_stock, remaining = _shown(record, "stock"), _shown(record, "patched")
    machine = chr(ord("A") + hardware.index(record["hardware"]))
    met = headline.reachable(stack, record)
    listed = ", ".join(f"**{fault}**" if fault in met else fault for fault in on_stock)
    code = "present" if provenance.is_current(record) else "earlier"
    trl = f"{stack.trl or ''} {extra}".strip()
    not_run = list(audit.due_cells(stack, record).values()).count(NOT_RUN)
    return name, trl, machine, code, f"{len(on_stock)} ({len(met)})", len(remaining), not_run, listed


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
    counts = ("Stock fails", "Patched fails", "Not run")
    parts = [
        "# Compatibility",
        NOTICE,
        "Search this page for your release, or run `vlfix status`. [matrix.md](matrix.md) gives the method. The faults "
        "that a stock GRPO run with ordinary settings can meet are in bold, and counted in brackets.",
        "![Releases by faults, stock beside patched](heatmap.svg)",
        "## Releases",
        provenance.described(list(records.values()), "stacks"),
        "Hardware: " + "; ".join(f"{chr(ord('A') + index)} is {name}" for index, name in enumerate(hardware)) + ".",
        table(
            ("transformers", "TRL", "Hardware", "Code", *counts, "[Faults](faults.md) on stock"),
            [_stack_row(stack, records, hardware) for stack in stacks],
        ),
        "## One model, one answer",
        f"Releases on which a family's fixed checkpoint crashes, or gives log-probs {audit.SAME_ANSWER} or more from "
        "the median of all patched releases. A GRPO step is compared by its loss and its gradient.",
        table(("Family", "Stock", "Patched"), answers),
    ]
    return "\n\n".join(parts) + "\n"


def _benchmarks(*topics: str) -> str:
    chosen = {key: result for key, result in benchmarks.load().items() if key.partition(":")[0] in topics}
    rows = [
        (row["what"], key.split()[1], row["figure"], row["target"]) for key in chosen for row in chosen[key]["rows"]
    ]
    hardware = "; ".join(sorted({result["hardware"] for result in chosen.values()}))
    return f"{table(('What', 'Stack', 'Measured', 'Target'), rows)}\n\nHardware: {hardware}."


def pages() -> dict[Path, str]:
    records, docs = {stack: results.load(stack) for stack in releases.listed()}, ROOT / "docs"
    learning = next(result for key, result in benchmarks.load().items() if key.startswith("learning"))
    topics = ("startup", "positions", "steps", "rollouts", "learning", "resuming")
    tables = {topic: _benchmarks(topic) for topic in topics}
    return {
        docs / "faults.md": _faults(records),
        docs / "models.md": census_page.page(),
        docs / "releases.md": between_page.page(),
        docs / "compatibility.md": _compatibility(records),
        docs / "heatmap.svg": charts.heat_map(records, [fault.id for fault in _without_speedups()]),
        docs / "reward.svg": charts.rewards(*(row["curve"] for row in learning["rows"])),
        docs / "benchmarks.md": filled(docs / "benchmarks.md", **tables),
        docs / "verify.md": filled(docs / "verify.md", alarms=_benchmarks("alarms"), census=census_page.stops()),
        docs / "speedups.md": filled(docs / "speedups.md", measured=_benchmarks("sharing", "sharing_elsewhere")),
        ROOT / "vlfix/_advice/measured.json": shipped.text(records),
        docs / "preview.md": filled(docs / "preview.md", measured=_benchmarks("scanning")),
        docs / "video.md": filled(docs / "video.md", measured=_benchmarks("video")),
        docs / "vllm.md": filled(docs / "vllm.md", measured=_benchmarks("vllm_rollouts")),
        ROOT / "README.md": filled(
            ROOT / "README.md", headline=headline.summary(records), families=census_page.front_table()
        ),
    }


def publish() -> int:
    for path, text in pages().items():
        path.write_text(text)
    problems = audit.problems({stack: results.load(stack) for stack in releases.listed()})
    print("\n".join(problems) or "The results and the registry agree.")
    return int(bool(problems))


def check() -> int:
    """Fails on each result that earlier code produced, since it says nothing of the present code."""
    stale = {"matrix": [s for s in releases.listed() if not provenance.is_current(results.load(s))]}
    stale["census"] = [s for s in census.STACKS if not provenance.is_current(*census.load(s).values())]
    compared = between.load()
    stale["between"] = [s for s in between.listed() if not provenance.is_current(*compared.get(str(s), {}).values())]
    for target, stacks in stale.items():
        if stacks:
            print(f"`make {target}` is due on {len(stacks)} stacks: {' '.join(map(str, stacks))}")
    return int(any(stale.values()))
