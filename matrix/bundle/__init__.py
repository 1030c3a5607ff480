"""`make gpu-bundle`: the checks of `matrix.on_device` in one folder, for a GPU machine with no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from .. import environments
from ..environments import ROOT
from ..stacks import NEWEST

FOLDER = ROOT / "dist/gpu-bundle"
MOST_BYTES = 40 * 10**6
PYTHON = "3.12"
MACHINE = (
    *("torch==2.11.0", "torchvision==0.26.0", "transformers==5.17.0", "accelerate==1.15.0", "peft==0.21.0"),
    *("timm", "pyarrow==23.0.1", "pandas", "xxhash", "pytest", "wrapt"),
)
"""What that machine is known to have."""
_MAIN_STACK = [
    *(pin for pin in NEWEST.requirements if pin.startswith(("transformers=", "trl=", "accelerate=", "peft="))),
    "huggingface-hub",
]
"""These take the place of the machine's own. The torch stays the machine's, since it alone is over a gigabyte."""
_WHEELS = """httpx2 httpcore2 truststore click datasets==4.8.5 dill==0.4.1 multiprocess==0.70.19
liger-kernel==0.8.7 num2words hjson einops nvidia-ml-py pydantic==2.12.5 annotated-types typing-inspection requests
urllib3 charset-normalizer pydantic-core==2.41.5 msgpack py-cpuinfo"""
_PYTHONS = ("3.11", PYTHON, "3.13")
_DEEPSPEED = "deepspeed==0.20.4"
_SOURCES = ("LICENSE", "vlfix", "matrix")


def copy_sources(folder: Path) -> None:
    for name in _SOURCES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "results", "results.json")
            )
        else:
            shutil.copy(ROOT / name, folder / name)
    shutil.copy(ROOT / "docs/gpu.md", folder / "README.md")
    shutil.copy(Path(__file__).with_name("run.py"), folder / "run")
    (folder / "run").chmod(0o755)


def _fetch_wheels(folder: Path) -> None:
    pip = [str(environments.uv().with_name("python")), "-m", "pip", "-qq", "--disable-pip-version-check"]
    for python in _PYTHONS:
        target = ["--python-version", python, "--only-binary", ":all:", "--platform", "manylinux2014_x86_64"]
        for place, wheels in ((folder, _WHEELS.split()), (folder / "main-stack", _MAIN_STACK)):
            subprocess.run([*pip, "download", "--no-deps", "-d", place, *target, *wheels], check=True)
    without_kernels = os.environ | {"DS_BUILD_OPS": "0"}  # the wheel is then pure Python
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, _DEEPSPEED], check=True, env=without_kernels)


def build() -> int:
    """Results that an earlier bundle has written stay."""
    for old in [path for path in FOLDER.glob("*") if path.name != "results"]:
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    copy_sources(FOLDER)
    _fetch_wheels(FOLDER / "wheels")
    size = sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file())
    print(f"{FOLDER.relative_to(ROOT)} has {size / 10**6:.1f} MB. Copy it to the GPU machine, and start its `run`.")
    return int(size > MOST_BYTES)


def rehearse(arguments: list[str]) -> int:
    """Runs the bundle on the CPU, with only that machine's packages."""
    python = environments.plain("gpu-machine", MACHINE, PYTHON)
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    print(f"Rehearsing with Python {PYTHON}", file=sys.stderr, flush=True)
    return subprocess.run([python, FOLDER / "run", "--device", "cpu", *arguments], env=clean).returncode
