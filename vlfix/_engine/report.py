"""What `apply()` and `status()` return."""

from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

State = Literal["applied", "pending", "not needed", "skipped", "failed", "displaced", "bypassed", "unknown"]
_MOST_NAMED = 3


@dataclass(frozen=True)
class FaultStatus:
    id: str
    state: State
    reason: str
    trainers: tuple[str, ...] = ()
    """Those whose own steps the fix sits in. Empty for a fix in the model, which serves every trainer."""
    acted: int = 0
    """The number of calls, in this process, in which its fix has changed something."""


@dataclass(frozen=True)
class Report:
    versions: dict[str, str | None]
    """Package to version; None where it is not installed."""
    faults: tuple[FaultStatus, ...]
    untested: tuple[str, ...]
    """The packages whose release lies outside the matrix."""

    def __iter__(self) -> Iterator[FaultStatus]:
        return iter(self.faults)

    def __getitem__(self, fault_id: str) -> FaultStatus:
        return {fault.id: fault for fault in self.faults}[fault_id]

    def as_dict(self) -> dict[str, Any]:
        faults = [asdict(fault) | {"trainers": list(fault.trainers)} for fault in self]
        return {"versions": self.versions, "untested": list(self.untested), "faults": faults}

    def __str__(self) -> str:
        width = max(len(fault.id) for fault in self)
        covered = {fault.id: f" [{', '.join(fault.trainers)}]" * bool(fault.trainers) for fault in self}
        counts = {fault.id: f" (acted: {fault.acted})" * bool(fault.acted) for fault in self}
        rows = [f"{f.id:{width}}  {f.state:10}  {f.reason}{covered[f.id]}{counts[f.id]}" for f in self]
        return "\n".join([describe_stack(self), *rows])


def describe_stack(report: Report, packages: tuple[str, ...] | None = None) -> str:
    found = [
        f"{package} {version}" + (" (untested)" if package in report.untested else "")
        for package, version in report.versions.items()
        if version and (packages is None or package in packages)
    ]
    return ", ".join(found) or "no transformers"


def in_force(report: Report) -> list[str]:
    return [fault.id for fault in report if fault.state in ("applied", "pending")]


def summarise(report: Report, speedups: Container[str] = ()) -> str:
    fixed = [name for name in in_force(report) if name not in speedups]
    failed = [fault.id for fault in report if fault.state in ("failed", "displaced")]
    is_many = len(fixed) > _MOST_NAMED
    parts = [f"patching {len(fixed)} faults" if is_many else f"patching {', '.join(fixed) or 'nothing'}"]
    parts += ["speed-ups on"] * any(name in speedups for name in in_force(report))
    parts += [f"could not patch {', '.join(failed)}"] * bool(failed)
    parts += ["`vlfix status --model PATH` lists those that can harm your model"] * is_many
    return f"{describe_stack(report, ('transformers', 'trl'))}: {'; '.join(parts)}"
