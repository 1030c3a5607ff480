"""Remembers the suites that have passed in `make test-all`, so that it can be stopped and taken up again."""

import hashlib
import subprocess
from collections.abc import Collection
from pathlib import Path

from .environments import HOME, ROOT

FOLDER = HOME / "passed"


def _is_read(name: str, own_tests: Collection[str]) -> bool:
    """Only the core suite reads the docs, and no test file imports another."""
    is_a_test = name.startswith("tests/") and Path(name).name.startswith("test_")
    return name in own_tests if is_a_test else not (name.startswith("docs/") or name.endswith(".md"))


def record_of(suite: str, own_tests: Collection[str], root: Path = ROOT) -> Path:
    """Returns the file for this suite's result. Its name changes with any file that the suite may read."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.split("\0")
    digest = hashlib.sha256(suite.encode())
    for name in sorted(name for name in names if _is_read(name, own_tests) and (root / name).is_file()):
        digest.update(name.encode() + hashlib.sha256((root / name).read_bytes()).digest())
    return FOLDER / f"{digest.hexdigest()[:16]}.json"
