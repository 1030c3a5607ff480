"""Runs everything in processes of its own, several at once. `--results` keeps a record of them."""

import argparse
import concurrent.futures
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vlfix._engine import registry, stack
from vlfix._lab.doctor import Outcome, hardware
from vlfix._lab.verdicts import CRASH, NOT_RUN, OK

from .runs import Run, runs

_PACKAGES = ("transformers", "trl", "torch", "peft", "accelerate", "deepspeed", "liger_kernel", "flash_attn", "vllm")


def _python(deadline: float, *arguments: str) -> tuple[str, str]:
    """Its output and its errors. At the deadline it is ended, with the ranks that it started."""
    if time.monotonic() > deadline:
        return "", "the time was up before it began"
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], start_new_session=True, **pipes) as process:
        try:
            return process.communicate(timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "", f"{process.communicate()[1]}\nit did not finish in time"


def _last_json(output: str) -> Any:
    start = f"\n{output}".rfind("\n{")
    return json.JSONDecoder().raw_decode(output, start)[0] if start >= 0 else None


def _take(name: str, run: Run, on_gpu: bool, deadline: float) -> Outcome:
    missing = [package for package in ("trl", *run.packages) if not importlib.util.find_spec(package)]
    if missing or (run.needs_a_gpu and not on_gpu):
        outcome, errors = Outcome(NOT_RUN, detail=f"it needs {' and '.join(missing) or 'a GPU'}"), ""
    else:
        output, errors = _python(deadline, "-m", "matrix.on_device.runs", name)
        found = _last_json(output)
        outcome = Outcome(**found) if found else Outcome(CRASH, detail=errors.strip()[-200:])
    figure = f" ({outcome.distance:.2g})" if outcome.verdict == OK else ""
    print(f"{name}: {outcome}{figure} {outcome.detail}".strip(), flush=True)
    if outcome.is_bad:
        print(f"{name}:\n{errors[-9000:]}", file=sys.stderr, flush=True)
    return outcome


def _probe(faults: list[str], deadline: float) -> dict[str, Any]:
    """For each fault, how many cases ran, and the names of those that fail on each side."""
    output, errors = _python(deadline, "-m", "vlfix", "doctor", "--json", *faults)
    if not (findings := (_last_json(output) or {}).get("faults")):
        print(f"The probes of {', '.join(faults)} did not finish: {errors[-1000:]}", flush=True)
        return {fault: {"cases": 0, "stock": [], "patched": ["did not finish"]} for fault in faults}
    cells = {}
    for finding in findings:
        cases = [case for case in finding["cases"] if case["patched"]["verdict"] != NOT_RUN]
        bad = {side: [case for case in cases if Outcome(**case[side]).is_bad] for side in ("stock", "patched")}
        cells[finding["id"]] = {"cases": len(cases)} | {side: [case["name"] for case in bad[side]] for side in bad}
        for case in bad["patched"]:
            print(f"{finding['id']} ({case['name']}): {Outcome(**case['patched'])} {case['patched']['detail']}")
    return cells


def _benchmark(deadline: float) -> list[dict[str, Any]] | None:
    """It needs the GPU to itself, and 40 GB of it. None when it fails."""
    output, errors = _python(deadline, "-m", "matrix.benchmarks.measure", "sharing:on_a_gpu")
    rows = json.loads(output.splitlines()[-1])["rows"] if '{"hardware"' in output else None
    print("\n".join(f"{row['what']}: {row['figure']}" for row in rows) if rows else f"The benchmark: {errors[-3000:]}")
    return rows


def _write(folder: Path, outcomes: dict[str, Any], cells: dict[str, Any], rows: Any) -> None:
    """A part of the tests adds to the record that is there."""
    versions = {package: version for package in _PACKAGES if (version := stack.version_of(package))}
    path = folder / f"transformers-{versions['transformers']}_trl-{versions.get('trl')}.json"
    earlier = json.loads(path.read_text()) if path.exists() else {"runs": {}, "faults": {}, "benchmark": []}
    record = {"hardware": hardware(), "versions": versions, "runs": earlier["runs"] | outcomes}
    record |= {"faults": dict(sorted((earlier["faults"] | cells).items())), "benchmark": rows or earlier["benchmark"]}
    path.write_text(json.dumps(record, indent=1) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make test-gpu")
    parser.add_argument("device", nargs="?", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", action="append", help="only the runs and faults whose name holds this")
    parser.add_argument("--skip", action="append", default=[], help="none whose name holds this")
    parser.add_argument("--results", type=Path, help="a folder for the record")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    os.environ.update(HF_HUB_OFFLINE="1", **({"CUDA_VISIBLE_DEVICES": "-1"} if options.device == "cpu" else {}))
    on_gpu = bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())
    if not on_gpu and options.device != "cpu":
        print("The GPU tests did not run: torch sees no GPU here. `make test-gpu DEVICE=cpu` runs what a CPU can.")
        return 2

    def is_chosen(name: str) -> bool:
        return any(part in name for part in options.only or [""]) and not any(part in name for part in options.skip)

    faults = [fault.id for fault in registry.faults() if is_chosen(fault.id)]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        taken = {
            name: pool.submit(_take, name, run, on_gpu, deadline) for name, run in runs().items() if is_chosen(name)
        }
        shares = [faults[start :: options.jobs] for start in range(min(options.jobs, len(faults)))]
        cells = {
            name: cell for share in pool.map(_probe, shares, [deadline] * len(shares)) for name, cell in share.items()
        }
    outcomes = {name: future.result() for name, future in taken.items()}
    rows = _benchmark(deadline) if on_gpu and is_chosen("benchmark") else []
    on_stock, remaining = (sum(bool(cell[side]) for cell in cells.values()) for side in ("stock", "patched"))
    failed = sum(outcome.is_bad for outcome in outcomes.values())
    print(f"On {hardware()}: {failed} runs failed. Faults shown: {on_stock} on stock, {remaining} after patching.")
    if options.results:
        _write(options.results, {name: asdict(outcome) for name, outcome in outcomes.items()}, cells, rows)
    return int(bool(failed or remaining or rows is None))


sys.exit(main())
