"""Every distinct crash that the matrix has seen on stock. `vlfix explain` is tested against them."""

import json
import re
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("crashes.json")
_FRAME = re.compile(r'File "[^"]*?/site-packages/([^"]+)", line \d+, in (\S+)')
_PLUMBING = re.compile(r"nn/modules/module|^kernels/|:(wrap|decorate_|vlfix_|<|__call__$|inner)")
_KEPT_FRAMES = 14
_lock = threading.Lock()


def is_the_recorders_own(error: Exception) -> bool:
    """A stock step can be so wrong that the lab cannot read it. No user meets that error."""
    return traceback.extract_tb(error.__traceback__)[-1].filename.endswith(
        ("_lab/steps/recorded.py", "_lab/steps/written.py", "_lab/steps/judge.py", "_lab/case.py")
    )


def described(fault_id: str, error: Exception) -> dict[str, Any]:
    """With the libraries' innermost frames. A crash in another process has its traceback in its cause."""
    is_remote = type(error.__cause__).__name__ in ("ProcessRaisedException", "_RemoteTraceback")
    text = str(error.__cause__) if is_remote else "".join(traceback.format_tb(error.__traceback__))
    found = [":".join(frame) for frame in _FRAME.findall(text) if not _PLUMBING.search(":".join(frame))]
    frames = list(dict.fromkeys(reversed(found)))[:_KEPT_FRAMES][::-1]
    is_named = type(error.__cause__).__name__ == "ProcessRaisedException"
    message = str(error) if is_named else f"{type(error).__name__}: {error}"
    message = re.sub(r"(/[\w.@+-]+){2,}", "...", message)
    return {"fault": fault_id, "error": message[:400], "frames": frames}


def _kind(crash: dict[str, Any]) -> tuple[str, ...]:
    place = [frame.partition(":")[2] for frame in crash["frames"][-1:]]
    place += [frame for frame in crash["frames"] if frame.endswith("utils.py:generate")]
    return crash["fault"], re.sub(r"\d+", "0", crash["error"][:120]), *place


def load() -> list[dict[str, Any]]:
    return json.loads(PATH.read_text()) if PATH.exists() else []


def add(stack: str, crashes: Iterable[dict[str, Any]]) -> None:
    """One of each kind stays, with the stack on which it was first seen."""
    with _lock:
        known = {_kind(crash): crash for crash in [*({"stack": stack} | each for each in crashes), *load()]}
        PATH.write_text("[\n" + ",\n".join(json.dumps(known[kind]) for kind in sorted(known)) + "\n]\n")
