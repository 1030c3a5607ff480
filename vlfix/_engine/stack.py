"""Finds the installed versions without importing the packages."""

import functools
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from packaging.version import InvalidVersion

from vlfix._engine.releases import matches, release_of

PACKAGES = ("transformers", "trl", "torch", "accelerate", "peft", "deepspeed", "flash_attn", "vllm")
TESTED = {"transformers": ("4.45.0", "5.27.1"), "trl": ("0.20.0", "1.21.0")}
_VERSION_LINE = re.compile(r"""^__version__ = ["']([^"']+)["']""", re.MULTILINE)


def _folder(package: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    # A bare folder of that name, such as a clone in the working directory, has no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def _share_of_files_intact(installed: importlib.metadata.Distribution, folder: Path) -> float:
    sizes = {folder.parent / file: file.size for file in installed.files or () if file.suffix == ".py"}
    return sum(path.is_file() and path.stat().st_size == size for path, size in sizes.items()) / max(len(sizes), 1)


def version_of(package: str) -> str | None:
    """Returns the version of the code that an import would run; None when the package is missing.

    The source comes before the metadata, which goes stale in an editable checkout and is absent on PYTHONPATH.
    TRL's own `__version__` is read from the metadata, so it is no better than that.
    """
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    loaded = namespace.get("__version__") or namespace.get("_objects", {}).get("__version__")  # in a lazy module
    loaded = None if loaded in (None, "unknown") else str(loaded)  # TRL 0.22.0 calls itself "unknown"
    if not (folder := _folder(package)):
        return loaded
    source = folder / "__init__.py"
    if source.is_file() and (match := _VERSION_LINE.search(source.read_text("utf-8", "replace"))):
        return loaded or match[1]
    if (folder.parent / "VERSION").is_file() and (folder.parent / "pyproject.toml").is_file():  # a checkout of TRL
        return (folder.parent / "VERSION").read_text("utf-8", "replace").strip()
    installed = list(importlib.metadata.distributions(name=package))
    if len(installed) > 1 and loaded in (None, *(each.version for each in installed)):
        return max(installed, key=lambda each: _share_of_files_intact(each, folder)).version or "unknown"
    return loaded or next((each.version for each in installed), None) or "unknown"


def detect() -> dict[str, str | None]:
    return {package: version_of(package) for package in PACKAGES}


@functools.cache
def is_loaded_within(package: str, releases: str) -> bool:
    """Says whether an imported package lies in these releases. It is cached, since `version_of` reads the disk."""
    return matches({package: releases}, {package: version_of(package)})


def is_parsable(version: str) -> bool:
    try:
        release_of(version)
    except InvalidVersion:
        return False
    return True


def untested(versions: Mapping[str, str | None]) -> tuple[str, ...]:
    """Returns the packages whose release lies outside the matrix."""
    return tuple(
        package
        for package, (oldest, newest) in TESTED.items()
        if (version := versions.get(package))
        and is_parsable(version)
        and not release_of(oldest) <= release_of(version) <= release_of(newest)
    )


def newer_than_tested(versions: Mapping[str, str | None]) -> list[str]:
    """Names each installed release that is newer than all in the matrix, as in "trl 1.21.0"."""
    return [
        f"{package} {versions[package]}"
        for package in untested(versions)
        if release_of(str(versions[package])) > release_of(TESTED[package][1])
    ]


@functools.cache
def _holds(folder: Path, parts: tuple[str, ...]) -> bool:
    path = folder.joinpath(*parts)
    return path.is_dir() or any(path.parent.glob(f"{path.name}.*"))


def lacks_module(name: str) -> bool:
    """Says whether the package's folder shows that this module can never be imported."""
    package, *parts = name.split(".")
    if name in sys.modules or not (folder := _folder(package)) or not folder.is_dir():
        return False
    return not _holds(folder, tuple(parts))
