"""Builds a stack's environment with uv.

Stacks with the same torch share one base environment through a `.pth` file. Each then costs a few seconds and
megabytes, and torch's bytecode is compiled once.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .stacks import Stack

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("VLFIX_ENVS") or Path.home() / ".cache" / "vlfix")
CPU_VLLM = ROOT / "tests/support/cpu_vllm"
# TRL 0.29 imports requests without declaring it, and SmolVLM's processor needs num2words.
_SHARED = ("datasets", "pillow", "num2words", "requests", "setuptools", "packaging", "wrapt", "pytest", "hypothesis")
_AV = "av==16.0.1"
_FFMPEG = HOME / _AV.replace("av==", "ffmpeg-of-av-")


class InstallError(Exception):
    pass


def _run(*command: str | Path, stdin: str | None = None) -> str:
    variables = {**os.environ, "DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
    if "vllm==" in f"{command} {stdin}":
        variables["UV_EXCLUDE"] = str(CPU_VLLM / "cuda-only.txt")
    variables |= {"FLASH_ATTENTION_FORCE_BUILD": "TRUE", "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=variables, cwd=HOME)
    if done.returncode:
        raise InstallError(done.stderr.strip())
    return done.stdout


@contextlib.contextmanager
def _stale(folder: Path, recipe: object) -> Iterator[bool]:
    """Locks the folder, and says whether it must be built: it is new, half built, or from another recipe."""
    HOME.mkdir(parents=True, exist_ok=True)
    stamp = folder / "recipe"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        is_stale = not stamp.exists() or stamp.read_text() != repr(recipe)
        if is_stale:
            shutil.rmtree(folder, ignore_errors=True)
        yield is_stale
        stamp.write_text(repr(recipe))


def uv() -> Path:
    folder = HOME / "uv"
    with _stale(folder, "uv") as is_stale:
        if is_stale:
            _run(sys.executable, "-m", "venv", folder)
            _run(folder / "bin/python", "-m", "pip", "install", "-q", "uv")
    return folder / "bin/uv"


def plain(name: str, packages: Sequence[str], python: str | None = None) -> Path:
    """The Python of an environment that holds these packages."""
    folder = HOME / name
    with _stale(folder, (packages, python or sys.version)) as is_stale:
        if is_stale:
            print(f"Installing {' '.join(packages)}", file=sys.stderr, flush=True)
            _run(uv(), "venv", "--python", python or sys.executable, folder)
            _run(uv(), "pip", "install", "--python", folder, *packages)
    return folder / "bin/python"


def tools() -> Path:
    """An environment with no torch, for the linters and the tests of the engine."""
    return plain(
        "tools", ("packaging", "wrapt", "pytest", "hypothesis", "ruff==0.17.8", "mypy==2.5.0", "import-linter")
    )


def site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def build(stack: Stack, extras: Sequence[str] = (), source_only: Sequence[str] = ()) -> Path:
    """The stack's Python. `source_only` packages build against its torch, without their CUDA parts."""
    base_name = f"base_{stack.torch[0].replace('==', '-')}_python-{stack.python or 'default'}"
    base = plain(base_name, (*stack.torch, *_SHARED), stack.python)
    suffix = "_" + hashlib.sha256(repr((extras, source_only)).encode()).hexdigest()[:8] if extras or source_only else ""
    folder = HOME / f"{stack.name}{suffix}"
    in_base = _run(uv(), "pip", "freeze", "--python", base)
    wanted = [*stack.requirements, *_SHARED, *extras]
    with _stale(folder, (wanted, source_only, in_base, str(base.resolve()))) as is_stale:
        if is_stale:
            _run(uv(), "venv", "--python", base.resolve(), folder)
            pins = folder / "pins.txt"
            pins.write_text(in_base)  # uv keeps the versions that it finds in its output file
            options = ("--no-header", "--no-annotate", "--python", folder / "bin/python", "-o", pins)
            resolved = _run(uv(), "pip", "compile", "-", *options, stdin="\n".join(wanted)).split()
            own = sorted(set(resolved) - set(in_base.split()))
            _run(uv(), "pip", "install", "--python", folder, "--no-deps", *own)
            (site_packages(folder) / "base.pth").write_text(f"{site_packages(base.parent.parent)}\n")
            if source_only:
                _run(uv(), "pip", "install", "--python", folder, "--no-deps", "--no-build-isolation", *source_only)
    if _AV in extras:
        _link_ffmpeg(site_packages(folder) / "av.libs")
    return folder / "bin/python"


def decoder(stack: Stack) -> tuple[str, ...]:
    """The extras that write and read video files. Each torchcodec is built for its own torch."""
    return _AV, "torchcodec" if stack.latest_torch else "torchcodec==0.9.1"


def _link_ffmpeg(libraries: Path) -> None:
    """torchcodec looks for FFmpeg's libraries under their plain names. av's wheel has them, with a hash in each."""
    _FFMPEG.mkdir(exist_ok=True)
    for library in libraries.iterdir():
        for name in {library.name, re.sub(r"-[0-9a-f]{8}(\.so\.\d+).*", r"\1", library.name)}:
            with contextlib.suppress(FileExistsError):
                os.link(library, _FFMPEG / name)


def source_copy(folder: Path) -> Path:
    """The files that a release is built from, so that a build leaves nothing in the checkout."""
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "matrix", "tests")
    return Path(shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=left_out))


def wheel(folder: Path) -> Path:
    """Builds the sdist in this folder, and the wheel from that."""
    _run(uv(), "build", "--python", sys.executable, "--out-dir", folder, source_copy(folder))
    return next(folder.glob("*.whl"))


def vllm_variables() -> dict[str, str]:
    """vLLM on a CPU: in one process, on loopback, and with no usage reports."""
    chosen = dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1")
    chosen |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1")
    chosen |= dict.fromkeys(("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), str(HOME / "vllm"))
    chosen |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    return chosen | {"TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": os.pathsep.join(map(str, (ROOT, CPU_VLLM)))}


def variables(threads: int | None = 1, stack: Stack | None = None) -> dict[str, str]:
    """The environment variables for running this checkout in a stack."""
    chosen = {name: value for name, value in os.environ.items() if not name.startswith("VLFIX")}
    chosen.pop("PYTHONDONTWRITEBYTECODE", None)  # imports take more than twice as long without bytecode
    chosen |= {"PYTHONPATH": str(ROOT), "VLFIX_ENVS": str(HOME)}
    chosen |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
    chosen["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the base declares plugins that a stack's older package lacks
    chosen["DS_ACCELERATOR"] = "cpu"
    chosen["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, (chosen.get("LD_LIBRARY_PATH"), str(_FFMPEG))))
    chosen |= vllm_variables() if stack and stack.has_vllm else {}
    if stack and stack.vllm == "0.35.0":
        chosen |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif stack and stack.has_vllm:  # on a rank that hides its GPUs, vLLM would pick a runner that needs their kernels
        chosen["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    return chosen | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
