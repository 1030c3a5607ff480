"""Which code produced a result, so that one from earlier code is never taken for a result of the present code."""

import functools
import hashlib
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .environments import ROOT


@functools.cache
def fingerprint(root: Path = ROOT) -> str:
    """Hashes the library, with its probes and judges. A commit would also move with the docs and the results."""
    # `vlfix/patches` is a link to `patches`, which only some Pythons follow here.
    paths = {path.resolve() for folder in ("vlfix", "patches") for path in (root / folder).rglob("*.py")}
    digest = hashlib.sha256()
    # The GPU bundle holds a copy in the link's place.
    for name, path in sorted(
        (p.relative_to(root.resolve()).as_posix().replace("vlfix/patches/", "patches/"), p) for p in paths
    ):
        digest.update(f"{name}\n{path.read_text('utf-8')}".encode())
    return digest.hexdigest()[:12]


def current() -> dict[str, str]:
    """The fields that open a result. The commit is for people, and is marked when the library differs from it."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    commit = git("rev-parse", "--short", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "vlfix", "patches"))
    return {"commit": commit, "code": fingerprint()}


def is_current(*records: Mapping[str, Any]) -> bool:
    return bool(records) and all(record.get("code") == fingerprint() for record in records)


def described(records: Sequence[Mapping[str, Any]], unit: str) -> str:
    """A sentence for the docs, which changes as soon as the library does."""
    earlier = [record for record in records if record and not is_current(record)]
    if not earlier:
        return f"All {len(records)} {unit} come from the present code."
    commits = ", ".join(
        sorted({each["commit"] for record in earlier for each in (record, *record.get("later", {}).values())})
    )
    return (
        f"Of {len(records)} {unit}, {len(earlier)} come from earlier code (commit {commits}), and have not been "
        "repeated on the present code."
    )
