"""The list of stacks in `stacks.txt`, and how new releases join it."""

import re
import subprocess

from . import environments
from .stacks import LIST, Stack, listed, release

__all__ = ["add_new", "listed"]
_OLDEST = {"transformers": (4, 45), "trl": (0, 20)}


def _offered(package: str) -> list[str]:
    command = [str(environments.uv().with_name("python")), "-m", "pip", "index", "versions", package]
    line = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[1]
    versions = [text for text in line.partition(": ")[2].split(", ") if re.fullmatch(r"[\d.]+", text)]
    return sorted((version for version in versions if release(version) >= _OLDEST[package]), key=release)


def add_new() -> list[Stack]:
    """A new TRL is paired with the newest transformers, and the newest of both with each other."""
    stacks, transformers, trl = listed(), _offered("transformers"), _offered("trl")
    new = [Stack(transformers[-1], version) for version in trl if all(stack.trl != version for stack in stacks)]
    new += [stack for stack in [Stack(transformers[-1], trl[-1])] if stack not in stacks + new]
    new += [Stack(version) for version in transformers if all(s.transformers != version for s in stacks + new)]
    with LIST.open("a") as file:
        file.writelines(f"{stack}\n" for stack in new)
    return new
