"""Runs the probes in each stack that has no result from the present code."""

import concurrent.futures
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from vlfix._lab.verdicts import BAD

from . import crashes, environments, provenance, results
from .stacks import Stack


def _reason(log: str) -> str:
    """The end of an error, without this machine's paths and hosts."""
    lines = [line.strip() for line in log.strip().splitlines()] or ["no output"]
    text = " ".join(lines) if "Traceback" not in log else lines[-1]
    return re.sub(r"(https?:/)?(/[\w.@+-]+){2,}/?", "...", text)[-300:]


def _run_stack(stack: Stack, source: dict[str, str], only: Sequence[str]) -> str:
    try:
        python = environments.build(stack)
    except environments.InstallError as error:
        if "No solution found" not in str(error) and results.load(stack):  # a network fault must not erase results
            return f"FAILED to install: {_reason(str(error))}"
        results.save(stack, source | {"unusable": f"cannot be installed: {_reason(str(error))}"})
        return "cannot be installed"
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "cell.json"
        chosen = [fault.id for fault in results.faults_of(stack) if not only or fault.id in only]
        command = [str(python), "-m", "matrix.cell", str(output), *chosen]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=environments.variables(stack=stack), timeout=1800
            )
        except subprocess.TimeoutExpired:
            return "FAILED to finish in 30 minutes"
        if not output.exists():
            if "in examine" in done.stderr or "Traceback" not in done.stderr:
                return f"FAILED with status {done.returncode}: {_reason(done.stderr)}"
            results.save(stack, source | {"unusable": f"cannot be imported: {_reason(done.stderr)}"})
            return "cannot be imported"
        record = json.loads(output.read_text())
    crashes.add(str(stack), record.pop("crashes"))
    if only and "faults" in (earlier := results.load(stack)):  # the stack as a whole stays as old as it was
        later = earlier.get("later", {}) | dict.fromkeys(record["faults"], source)
        results.save(stack, earlier | {"faults": earlier["faults"] | record["faults"], "later": later})
    else:
        results.save(stack, source | record)
    cells = record["faults"]
    wrong = [name for name, cell in cells.items() if cell["patched"]["verdict"] in BAD]
    on_stock = sum(cell["stock"]["verdict"] in BAD for cell in cells.values())
    return f"{on_stock} faults on stock, " + (f"FAILED with vlfix: {', '.join(wrong)}" if wrong else "none with vlfix")


def run(stacks: Sequence[Stack], everything: bool, jobs: int | None, only: Sequence[str] = ()) -> int:
    source = provenance.current()
    due = [stack for stack in stacks if everything or not provenance.is_current(results.load(stack))]
    print(f"{len(due)} of {len(stacks)} stacks to run", flush=True)
    start, failures = time.monotonic(), 0
    with concurrent.futures.ThreadPoolExecutor(jobs or min(os.cpu_count() or 1, 8)) as pool:
        tasks = {pool.submit(_run_stack, stack, source, only): stack for stack in due}
        try:
            for count, task in enumerate(concurrent.futures.as_completed(tasks), 1):
                minutes = (time.monotonic() - start) / 60
                left = minutes / count * (len(due) - count)
                print(
                    f"[{count}/{len(due)}, {minutes:.0f} min, {left:.0f} left] {tasks[task]}: {task.result()}",
                    flush=True,
                )
                failures += "FAILED" in task.result()
        except KeyboardInterrupt:
            pool.shutdown(cancel_futures=True)
            sys.exit("Stopped. The same command goes on from here.")
    return int(failures > 0)
