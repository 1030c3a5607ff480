"""Finds the installed versions without importing the packages."""

import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

from packaging.version import InvalidVersion

from ._releases import release_of

PACKAGES = ("transformers", "trl", "torch", "accelerate", "peft", "deepspeed", "flash_attn")
TESTED = {"transformers": ("4.45.0", "5.27.1"), "trl": ("0.20.0", "1.20.0")}
_VERSION_LINE = re.compile(r"""^__version__ = ["']([^"']+)["']""", re.MULTILINE)


def _folder(package: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    # A bare folder of that name, such as a clone in the working directory, has no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def version_of(package: str) -> str | None:
    """The version of the code that an import would run; None when the package is missing.

    The source comes before the metadata, which goes stale in an editable checkout and is absent on PYTHONPATH.
    """
    loaded = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if loaded and loaded != "unknown":  # which is what TRL 0.22.0 calls itself
        return str(loaded)
    if not (folder := _folder(package)):
        return None
    source = folder / "__init__.py"
    if source.is_file() and (match := _VERSION_LINE.search(source.read_text("utf-8", "replace"))):
        return match[1]
    try:
        return importlib.metadata.version(package) or "unknown"
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def detect() -> dict[str, str | None]:
    return {package: version_of(package) for package in PACKAGES}


def is_parsable(version: str) -> bool:
    try:
        release_of(version)
    except InvalidVersion:
        return False
    return True


def untested(versions: dict[str, str | None]) -> tuple[str, ...]:
    """The packages whose release lies outside the matrix."""
    return tuple(
        package
        for package, (oldest, newest) in TESTED.items()
        if (version := versions.get(package))
        and is_parsable(version)
        and not release_of(oldest) <= release_of(version) <= release_of(newest)
    )


def lacks_module(name: str) -> bool:
    """Whether the package's folder shows that this module can never be imported."""
    package, *parts = name.split(".")
    if name in sys.modules or not (folder := _folder(package)) or not folder.is_dir():
        return False
    path = folder.joinpath(*parts)
    return not (path.is_dir() or any(path.parent.glob(f"{path.name}.*")))
