"""The time and the memory of training on video files. Each figure comes from a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from vlfix._lab.videos import write_video

from ..environments import ROOT
from .measure import Row, row

_BEFORE = "2d25bb4"
"""vlfix 0.4.0, which decoded a file for each row and pass."""


def _clip(folder: str, seconds: int, size: tuple[int, int], seed: int = 0) -> str:
    """A pattern that drifts, at 24 frames a second."""
    pattern = numpy.random.default_rng(seed).integers(0, 255, (size[1] // 16, size[0] // 16, 3), "uint8")
    pattern = pattern.repeat(16, 0).repeat(16, 1)
    frames = [numpy.roll(pattern, 2 * number, 1) for number in range(48)] * (seconds // 2)
    return write_video(f"{folder}/{seconds}-{seed}.mp4", frames, 24)


def _measured(library: Path | str, **job: Any) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("video_run.py")), json.dumps(job)]
    variables = os.environ | {"PYTHONPATH": str(library), "PYTHONSAFEPATH": "1"}
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def real_model() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        earlier = subprocess.run(
            ["git", "archive", _BEFORE, "vlfix", "patches"], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "x", "-C", folder], input=earlier.stdout, check=True)
        job = {"paths": [_clip(folder, 10, (1280, 720))], "is_real": True, "generations": 8, "frames": 2, "steps": 1}
        before, now = (_measured(library, **job) for library in (folder, ROOT))
    what = "A GRPO step of SmolVLM2-256M-Video on 2 frames of a 10 s 720p clip, with 8 generations"
    yield row(f"{what}: time, against vlfix 0.4.0", now["seconds"] / before["seconds"], seconds=now["seconds"])
    yield row("Its time spent decoding, against 0.4.0", now["decoding"] / before["decoding"], "0.1 or less")
    yield row("Its peak resident memory, against 0.4.0", now["peak"] / before["peak"])


def memory() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        job = {"is_real": False, "generations": 2, "frames": 4}
        paths = [_clip(folder, 2, (640, 480), seed) for seed in range(10)]
        resident = _measured(ROOT, paths=paths, steps=100, **job)["resident"]
        short, long = (
            _measured(ROOT, paths=[_clip(folder, length, (640, 480))], steps=2, **job) for length in (2, 120)
        )
    yield row(
        "Resident memory after step 100 of a tiny Qwen2.5-VL on 480p clips, against step 10",
        resident[99] / resident[9],
        "1",
    )
    yield row("Its peak with 4 frames of a 120 s clip, against a 2 s clip", long["peak"] / short["peak"], "1")
