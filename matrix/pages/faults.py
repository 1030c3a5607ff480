"""docs/faults.md, from the fault records and stock's cells."""

from vlfix._engine import registry
from vlfix._engine.records import Fault
from vlfix._lab.verdicts import NOT_RUN

from .. import audit, plan
from ..cells import STOCK
from ..store import Evidence
from .markdown import NOTICE, table


def without_speedups() -> list[Fault]:
    return [fault for fault in registry.faults() if fault.kind != "speed-up"]


def _releases(fault: Fault) -> str:
    return " with ".join(f"{package} `{text}`" for package, text in fault.affects.items())


def _harm(evidence: Evidence, fault: Fault) -> str:
    shown = audit.showing(evidence, fault.id)
    families = sorted({name for cell in shown.values() for name in cell.facts.get("harmed", ())})
    cells = [plan.probe(cells, fault.id, STOCK) for cells in evidence.values()]
    counts = (
        f"{len(shown)} of the {sum(cell.verdict != NOT_RUN for cell in cells if cell)} stacks on which it was probed"
    )
    return f"{counts}, with {', '.join(families)}" if families else counts


def _reach(fault: Fault) -> list[str]:
    if not fault.stock_runs:
        return ["- A stock GRPO run with ordinary settings does not meet it."]
    spans = [" with ".join(f"{package} `{text}`" for package, text in each.items()) for each in fault.stock_runs]
    return [f"- A stock GRPO run meets it only on {', or on '.join(spans)}."] * all(spans)


def page(evidence: Evidence) -> str:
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
            [(f"[{f.id}](#{f.id})", f.kind, f.effect) for f in without_speedups()],
        )
    )
    for fault in without_speedups():
        source = registry.modules()[fault.id].removeprefix("vlfix.").replace(".", "/") + ".py"
        facts = [f"- Met when: {fault.trigger}", *_reach(fault), f"- Shown on: {_harm(evidence, fault)}"]
        facts += [f"- Patched on: {_releases(fault)}", f"- Fix: {fault.remedy} ([source](../{source}))"]
        facts += [f"- Upstream: {', '.join(f'<{url}>' for url in fault.upstream)}"] * bool(fault.upstream)
        parts += [f"## {fault.id}", fault.effect, "\n".join(facts)]
        if fault.errors:
            texts = dict.fromkeys(map(str, fault.errors))
            parts += ["Where stock complains, it says (sizes vary):", "\n".join(["```", *texts, "```"])]
    return "\n\n".join(parts) + "\n"
