"""What the matrix and the census found. `make docs` writes `measured.json` from their results."""

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from vlfix._engine.records import Fault
from vlfix._lab.verdicts import CRASH, REFUSED, RIGHT, WRONG

Versions = Mapping[str, str | None]
ANY_FAMILY = "*"
_STANDINGS = {RIGHT: "proved right", REFUSED: "refused", CRASH: "crashes", WRONG: "wrong"}


@functools.cache
def _measured() -> dict[str, Any]:
    return json.loads(resources.files("vlfix._advice").joinpath("measured.json").read_bytes())


def stack_name(versions: Versions, with_trl: bool = True) -> str:
    return "+".join(filter(None, (versions["transformers"], versions["trl"] if with_trl else None)))


def is_spared(fault: Fault, family: str, versions: Versions) -> bool:
    """Says whether its probe ran on these very releases, and found that family right on stock."""
    stacks = _measured()["spared"].get(fault.id, {}).get(family, "")
    return stack_name(versions, with_trl="trl" in fault.affects) in stacks.split()


def standing(family: str | None, versions: Versions) -> tuple[str, list[str]]:
    """Returns the census's worst verdict with vlfix, and the stacks that gave it."""
    # The installed one outranks the others.
    verdicts = _measured()["families"].get(family, {})
    if not verdicts:
        return "untested", []
    installed = stack_name(versions)
    verdicts = {installed: verdicts[installed]} if installed in verdicts else verdicts
    worst = max(verdicts.values(), key=list(_STANDINGS).index)
    return _STANDINGS[worst], [stack for stack, verdict in verdicts.items() if verdict == worst]
