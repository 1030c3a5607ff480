"""Reads a training log of any size, as terminals and launchers leave it."""

import re
from collections.abc import Iterator
from typing import TextIO

_BLOCK = 1 << 20
_LOOK_BACK = 1 << 17
"""Enough for the interleaved tracebacks of a node's ranks."""
_LONGEST_MESSAGE = 1 << 11
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK = re.compile(r"\[(?:rank|default)\s?\d+\]")
_FRAME = re.compile(
    r"""(\w+\.py)
    (?: "?,\ line\ \d+,\ in\   # Python
      | :\d+[:,]?\ in\         # rich, pytest and IPython
      | \ in\                  # Colab
    )(?:\w+\.)*([\w<>]+)""",
    re.VERBOSE,
)
_ERROR = re.compile(r"(?:\wError|\wException|StopIteration)(?::|$)", re.MULTILINE)
GAP = rf"(?:\s|{_RANK.pattern}:?)+"
"""Between two words of a message, which a terminal may have wrapped."""


def passages(log: TextIO) -> Iterator[tuple[str, int]]:
    """Yields overlapping pieces without control codes, each with the place from which its messages are still unread."""
    kept = ""
    while block := log.read(_BLOCK):
        text = kept + _CONTROLS.sub("", (block + log.readline(_LONGEST_MESSAGE)).replace("\0", ""))
        yield text, max(len(kept) - _LONGEST_MESSAGE, 0)
        kept = text[-_LOOK_BACK:]


def line_start(text: str, place: int) -> int:
    return text.rfind("\n", 0, place) + 1


def is_an_error(text: str, place: int) -> bool:
    """Says whether the message is an error, and not a warning."""
    return bool(_ERROR.search(text, max(line_start(text, place), place - _LONGEST_MESSAGE), place + 40))


def frames_before(text: str, place: int, message: re.Pattern[str]) -> list[str]:
    """Returns `file.py:function` for each frame of the traceback that ends here."""
    # Other ranks may end in the same message.
    start = line_start(text, place)
    rank = _RANK.search(text, start, place)
    frames: list[str] = []
    for line in reversed(text[max(start - _LOOK_BACK, 0) : start].splitlines()):
        line = line[:_LONGEST_MESSAGE]
        if rank and (other := _RANK.search(line)) and other[0] != rank[0]:
            continue
        if ".py" in line and (frame := _FRAME.search(line)):
            frames.append(f"{frame[1]}:{frame[2]}")
        elif _ends_another_traceback(line) and not message.search(line):
            break
    return frames


def _ends_another_traceback(line: str) -> bool:
    return bool(_ERROR.search(line)) and "except " not in line
