"""`make docs`: writes the pages that come from the fault records, the evidence and the benchmarks."""

from pathlib import Path

from .. import benchmarks, plan
from ..environments import ROOT
from ..store import Evidence
from . import charts, compatibility, faults, headline, models, releases, shipped
from .markdown import filled, table


def _benchmarks(*topics: str) -> str:
    chosen = {key: result for key, result in benchmarks.load().items() if key.partition(":")[0] in topics}
    rows = [
        (row["what"], key.split()[1], row["figure"], row["target"]) for key in chosen for row in chosen[key]["rows"]
    ]
    hardware = "; ".join(sorted({result["hardware"] for result in chosen.values()}))
    return f"{table(('What', 'Stack', 'Measured', 'Target'), rows)}\n\nHardware: {hardware}."


def pages(evidence: Evidence) -> dict[Path, str]:
    docs = ROOT / "docs"
    learning = next(result for key, result in benchmarks.load().items() if key.startswith("learning"))
    topics = ("startup", "positions", "steps", "rollouts", "learning", "resuming")
    tables = {topic: _benchmarks(topic) for topic in topics}
    return {
        docs / "faults.md": faults.page(evidence),
        docs / "models.md": models.page(evidence),
        docs / "releases.md": releases.page(evidence),
        docs / "compatibility.md": compatibility.page(evidence),
        docs / "heatmap.svg": charts.heat_map(evidence, [fault.id for fault in faults.without_speedups()]),
        docs / "reward.svg": charts.rewards(*(row["curve"] for row in learning["rows"])),
        docs / "matrix.md": filled(docs / "matrix.md", seconds=headline.seconds(evidence)),
        docs / "benchmarks.md": filled(docs / "benchmarks.md", **tables),
        docs / "verify.md": filled(docs / "verify.md", alarms=_benchmarks("alarms"), census=models.stops(evidence)),
        docs / "speedups.md": filled(docs / "speedups.md", measured=_benchmarks("sharing", "sharing_elsewhere")),
        ROOT / "vlfix/_advice/measured.json": shipped.text(evidence),
        docs / "preview.md": filled(docs / "preview.md", measured=_benchmarks("scanning")),
        docs / "video.md": filled(docs / "video.md", measured=_benchmarks("video")),
        docs / "vllm.md": filled(docs / "vllm.md", measured=_benchmarks("vllm_rollouts")),
        ROOT / "README.md": filled(
            ROOT / "README.md", headline=headline.summary(evidence), families=models.front_table(evidence)
        ),
    }


def publish() -> None:
    for path, text in pages(plan.load()).items():
        path.write_text(text)
