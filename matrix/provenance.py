"""Which code produced a cell, so that one from earlier code is never taken for a result of the present code."""

import functools
import hashlib
import importlib.util
from pathlib import Path

from vlfix._engine import registry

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


@functools.cache
def of_a_probe(fault_id: str) -> str:
    """Hashes a probe's own file. Stock's side depends on no fix."""
    spec = importlib.util.find_spec(f"{registry.modules()[fault_id]}_probe")
    return hashlib.sha256(Path(str(spec and spec.origin)).read_text("utf-8").encode()).hexdigest()[:8]
