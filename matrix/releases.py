"""`make new-releases`: lists the releases that the index has gained, runs what is due, and says what they change."""

import re
import subprocess
import sys
from collections.abc import Iterator, Sequence

from . import environments, plan
from .cells import STOCK
from .kinds import PROBES
from .stacks import LIST, Stack, listed, release
from .store import Cells, Evidence

_OLDEST = {"transformers": (4, 45), "trl": (0, 20)}
_WITH_THE_BOUNDS = environments.ROOT / "vlfix/_engine/stack.py"


def _offered(package: str) -> list[str]:
    command = [str(environments.uv().with_name("python")), "-m", "pip", "index", "versions", package]
    line = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[1]
    versions = [text for text in line.partition(": ")[2].split(", ") if re.fullmatch(r"[\d.]+", text)]
    return sorted((version for version in versions if release(version) >= _OLDEST[package]), key=release)


def not_yet_listed(stacks: Sequence[Stack], transformers: Sequence[str], trl: Sequence[str]) -> list[Stack]:
    """A new TRL is paired with the newest transformers, and the newest of both with each other."""
    new = [Stack(transformers[-1], version) for version in trl if all(stack.trl != version for stack in stacks)]
    new += [stack for stack in [Stack(transformers[-1], trl[-1])] if stack not in [*stacks, *new]]
    return new + [Stack(each) for each in transformers if all(s.transformers != each for s in [*stacks, *new])]


def with_the_bounds(source: str, stacks: Sequence[Stack]) -> str:
    """Raises `TESTED`. The library cannot read the list, which is not in the wheel."""
    for package in _OLDEST:
        newest = max(filter(None, (stack.versions[package] for stack in stacks)), key=release)
        source = re.sub(rf'(?m)^(TESTED = .*"{package}": \("[\d.]+", ")[\d.]+', rf"\g<1>{newest}", source)
    return source


def _verdicts(cells: Cells) -> dict[tuple[str, ...], str]:
    return {key: cell.verdict for key, cell in cells.items() if cell.side == STOCK or key.kind != PROBES}


def differences(new: Stack, evidence: Evidence, earlier: Evidence) -> Iterator[str]:
    """`earlier` has the cells that are no longer wanted once this stack is the newest."""
    alike = [stack for stack in evidence if stack.is_plain and bool(stack.trl) == bool(new.trl)]
    before = max((stack for stack in alike if stack.order < new.order), key=lambda stack: stack.order)
    then, now = _verdicts(earlier.get(before, {}) | evidence[before]), _verdicts(evidence[new])
    moved = [key for key in now if then.get(key, now[key]) != now[key]]
    yield f"{new} differs from {before} in {len(moved)} of the {len(now.keys() & then.keys())} cells that both have."
    yield from (f"  {', '.join(filter(None, key))}: {then[key]} -> {now[key]}" for key in moved)
    families = [set(plan.found_by_setup(evidence[stack]).get("families", ())) for stack in (before, new)]
    yield from (f"  a new family: {name}" for name in sorted(families[1] - families[0]))


def add_and_run() -> int:
    earlier = plan.load()
    new = not_yet_listed(listed(), _offered("transformers"), _offered("trl"))
    print(f"New stacks: {' '.join(map(str, new)) or 'none'}", flush=True)
    with LIST.open("a") as file:
        file.writelines(f"{stack}\n" for stack in new)
    _WITH_THE_BOUNDS.write_text(with_the_bounds(_WITH_THE_BOUNDS.read_text(), listed()))
    # In another process, since the newest stack and the library's fingerprint are read once.
    status = subprocess.run([sys.executable, "-m", "matrix", "evidence"]).returncode
    evidence = plan.load()
    for stack in new:
        print("\n".join(differences(stack, evidence, earlier)))
    return status
