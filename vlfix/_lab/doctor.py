"""Runs every probe on the installed stack, stock and then patched."""

import contextlib
import importlib
import io
import logging
import os
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from vlfix._engine import registry, selection, stack
from vlfix._engine.records import Fault
from vlfix._engine.releases import matches
from vlfix._lab.case import Case, Unavailable, forget_the_last_precision
from vlfix._lab.verdicts import BAD, BEST_TO_WORST, CRASH, NOT_RUN, OK, WRONG


@dataclass(frozen=True)
class Outcome:
    verdict: str
    distance: float | None = None
    """From the reference. None after a crash, and when the result was not a number."""
    detail: str = ""

    @property
    def is_bad(self) -> bool:
        return self.verdict in BAD

    def __str__(self) -> str:
        return f"{self.verdict} by {self.distance:.2g}" if self.verdict == WRONG and self.distance else self.verdict


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the worst outcome. Of two wrong results, one that was not a number is the worse."""
    return max(
        outcomes,
        key=lambda outcome: (BEST_TO_WORST.index(outcome.verdict), outcome.distance is None, outcome.distance or 0),
    )


@dataclass(frozen=True)
class Finding:
    id: str
    state: str
    stock: dict[str, Outcome]
    patched: dict[str, Outcome]
    harmed: list[str]
    """The subjects of the cases that are bad on stock."""
    spared: Sequence[str] = ()
    """Those whose every case is right on stock."""

    def as_dict(self) -> dict[str, object]:
        sides = {"stock": self.stock, "patched": self.patched}
        cases = [{"name": name} | {side: asdict(sides[side][name]) for side in sides} for name in self.stock]
        summary = {side: asdict(worst(list(outcomes.values()))) for side, outcomes in sides.items()}
        return {"id": self.id, "state": self.state, **summary, "cases": cases}


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def measure(case: Case, on_crash: Callable[[Exception], None] = lambda _: None) -> Outcome:
    forget_the_last_precision()
    try:
        distance = float(case.measure())
    except Unavailable as reason:
        return Outcome(NOT_RUN, detail=str(reason))
    except Exception as error:
        on_crash(error)
        return Outcome(CRASH, detail=_brief(error))
    return Outcome(OK if distance < case.tolerance else WRONG, distance if distance < float("inf") else None)


def cases_of(fault: Fault) -> list[Case]:
    def unavailable(reason: str) -> list[Case]:
        def decline() -> None:
            raise Unavailable(reason)

        return [Case("all", decline)]

    versions = stack.detect()
    if "trl" in fault.affects and not (matches({"trl": ">=0.20"}, versions) or matches(fault.affects, versions)):
        return unavailable("needs TRL 0.20 or later")
    if fault.reorders_rows and (newer := stack.newer_than_tested(versions)):
        return unavailable(f"it stays off on {' and '.join(newer)}")
    try:
        cases = list(importlib.import_module(f"{registry.modules()[fault.id]}_probe").cases())
    except Exception as error:
        return unavailable(f"its imports failed: {_brief(error)}")
    return cases or unavailable("this stack has no model or setting that it concerns")


def hardware() -> str:
    import torch

    if torch.cuda.is_available():
        return str(torch.cuda.get_device_name())
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"CPU ({names[0] if names else platform.machine()})"


@contextlib.contextmanager
def test_bench() -> Iterator[None]:
    """Sets up quiet libraries, exact arithmetic, and one thread, which is fastest for tiny models and safe to fork."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each tiny trainer
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # on a GPU, the newest `from_pretrained` would download them
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        try:
            import torch

            torch.set_num_threads(1)
            torch.backends.cudnn.allow_tf32 = False
            if not torch.cuda.is_available():  # some TRL releases score with a Triton kernel, whatever the device
                os.environ.setdefault("TRITON_INTERPRET", "1")
            from vlfix._lab.models import Hardware

            Hardware.device = "cuda" if torch.cuda.is_available() else "cpu"
            yield
        finally:
            logging.disable(logging.NOTSET)


def by_subject(cases: Sequence[Case], outcomes: dict[str, Outcome]) -> tuple[list[str], list[str]]:
    """Returns the subjects that have a bad case, and those whose every case is right."""
    harmed = {case.subject for case in cases if outcomes[case.name].is_bad}
    doubtful = {case.subject for case in cases if outcomes[case.name].verdict != OK}
    return sorted(harmed), sorted({case.subject for case in cases} - doubtful)


def examine(
    faults: Sequence[Fault],
    progress: Callable[[int, int, str], None],
) -> list[Finding]:
    """Runs each fault's probe, stock and patched, and leaves the fixes applied. Call it inside `test_bench`."""
    selection.undo()
    cases = {fault.id: cases_of(fault) for fault in faults}
    total, done = 2 * sum(map(len, cases.values())), 0
    outcomes: dict[tuple[str, str], dict[str, Outcome]] = {}
    speedups = [fault.id for fault in faults if fault.kind == "speed-up"]
    fixes = [name for name in cases if name not in speedups]
    for side, names in (("stock", list(cases)), ("patched", fixes), ("patched", speedups)):
        if side == "patched" and (names is fixes or speedups):  # a fix is judged without the speed-ups
            selection.apply(speedups=names is speedups)
        for fault_id in names:
            for case in cases[fault_id]:
                progress(done, total, f"{side} {fault_id}")
                outcomes.setdefault((fault_id, side), {})[case.name] = measure(case)
                done += 1
    progress(total, total, "done")
    report = selection.status()
    findings = []
    for name, fault_cases in cases.items():
        stock = outcomes[name, "stock"]
        harmed, spared = by_subject(fault_cases, stock)
        findings.append(Finding(name, report[name].state, stock, outcomes[name, "patched"], harmed, spared))
    return findings
