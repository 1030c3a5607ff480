"""What installing and applying vlfix add to the start of a process."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import environments
from .measure import Row, ratio, row, seconds

_TIMED = """
import time
def timed(code):
    start = time.perf_counter(); exec(code); return time.perf_counter() - start
times = {code: timed(code) for code in %r}
print(times["import vlfix; vlfix.apply()"] / times["from trl import GRPOTrainer"])
"""


def interpreter() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        bare, installed = Path(folder) / "bare", Path(folder) / "installed"
        for home, packages in ((bare, ["wrapt", "packaging"]), (installed, [str(environments.wheel(Path(folder)))])):
            subprocess.run([environments.uv(), "venv", "-q", "--python", sys.executable, home], check=True)
            subprocess.run(
                [environments.uv(), "pip", "install", "-q", "--compile-bytecode", "--python", home, *packages],
                check=True,
            )

        def start(home: Path, **own: str) -> Callable[[], float]:
            variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | own
            return functools.partial(
                seconds, lambda: subprocess.run([home / "bin/python", "-c", ""], env=variables, cwd=folder)
            )

        yield row(
            "Interpreter start with VLFIX unset, installed over not",
            ratio(start(installed), start(bare), 200),
            "<= 1.1",
        )
        yield row("The same with VLFIX=1", ratio(start(installed, VLFIX="1"), start(bare), 200), "<= 1.25")


def applying() -> Iterator[Row]:
    steps = ["import vlfix; vlfix.apply()", "from trl import GRPOTrainer"]
    for label, order in (("before", steps), ("after", steps[::-1])):
        runs = [
            subprocess.run([sys.executable, "-c", _TIMED % order], capture_output=True, check=True) for _ in range(3)
        ]
        figure = statistics.median(float(run.stdout.splitlines()[-1]) for run in runs)
        yield row(f"`import vlfix; vlfix.apply()` {label} importing GRPOTrainer, over that import", figure, "<= 0.03")
