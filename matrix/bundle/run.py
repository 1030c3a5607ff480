#!/usr/bin/env python3
"""Runs the bundle's checks. It installs nothing outside this folder. `--help` lists the stages."""

import compileall
import importlib.metadata
import os
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

HERE = Path(__file__).resolve().parent
_CACHES = """XDG_CACHE_HOME HF_HOME TRITON_HOME TRITON_CACHE_DIR TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR
CUDA_CACHE_PATH"""


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def unpacked_wheels() -> list[Path]:
    """Unpacks the main stack, and each other wheel that the machine lacks. It only unzips, since pip may be missing."""
    folders, tags = {}, set(sys_tags())
    (HERE / "site").mkdir(exist_ok=True)
    for wheel in sorted(HERE.glob("wheels/**/*.whl")):
        name, _, _, its_tags = parse_wheel_filename(wheel.name)
        if (wheel.parent.name != "main-stack" and _is_installed(name)) or tags.isdisjoint(its_tags):
            continue
        folders[name] = folder = HERE / "site" / wheel.stem
        if not folder.exists():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(draft := tempfile.mkdtemp(dir=folder.parent))
            compileall.compile_dir(draft, ddir=folder, quiet=2)
            Path(draft).rename(folder)
    return list(folders.values())


if __name__ == "__main__":
    paths = os.pathsep.join(map(str, [HERE, *unpacked_wheels(), *filter(None, [os.environ.get("PYTHONPATH")])]))
    compileall.compile_dir(HERE / "vlfix", quiet=2)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("VLFIX")}
    variables |= {name: str(HERE / "cache" / name.lower()) for name in _CACHES.split()}
    variables |= {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONSAFEPATH": "1"}
    os.execve(sys.executable, [sys.executable, "-m", "matrix.on_device", *sys.argv[1:]], variables)
