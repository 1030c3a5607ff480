"""Reads a training log of any size, as terminals and launchers leave it."""

import json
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
    r"""(?<!\w)(\w+\.py)
    (?: "?,?\ ?line\ ?\d+,\ ?in\ ?  # Python
      | :\d+[:,]?\ ?in\ ?           # rich, pytest and IPython
      | \ in\                       # Colab
    )(?:\w+\.)*([\w<>]+)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|[\\"/nrt])""")
_BORDER = re.compile(r"^[ \t]*[│┃] ?| *[│┃] *$|^ +\"|\",?$", re.MULTILINE)
"""Of rich's boxes, and the quotes round each line of a notebook's output."""
_NOT_TEXT = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_LINES_OF_A_MESSAGE = 4
_ERROR = re.compile(r"(?:\wError|\wException|StopIteration)(?::|$)", re.MULTILINE)
BREAK = r"\n?"
"""Between any two characters, since a terminal wraps at its last column."""
GAP = rf"(?:\s|{_RANK.pattern}:?)+"
"""Between two words of a message, which a terminal may have wrapped."""


class NotText(Exception):
    pass


def _as_printed(text: str) -> str:
    """Removes what a JSON log, a terminal or rich has added."""
    text = _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text.replace("\0", ""))
    text = _CONTROLS.sub("", text)
    return _BORDER.sub("", text) if any(mark in text for mark in ("│", "┃", '",\n')) else text


def passages(log: TextIO) -> Iterator[tuple[str, int]]:
    """Yields overlapping pieces without control codes, each with the place from which its messages are still unread."""
    kept = ""
    while block := log.read(_BLOCK):
        if not kept and len(_NOT_TEXT.findall(block)) > max(len(block) // 50, 1) and "\ufffd" in block[1:]:
            raise NotText
        text = kept + _as_printed(block + log.readline(_LONGEST_MESSAGE))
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
    rank, is_named = _RANK.search(text, start, place), is_an_error(text, place)
    lines: list[str] = []
    for line in reversed(text[max(start - _LOOK_BACK, 0) : start].splitlines()):
        line = line[:_LONGEST_MESSAGE]
        if rank and (other := _RANK.search(line)) and other[0] != rank[0]:
            continue
        # A long error may have begun a few lines above the words that were found.
        is_its_own = len(lines) < _LINES_OF_A_MESSAGE and not is_named and not any(map(_FRAME.search, lines))
        if _ends_another_traceback(line) and not _FRAME.search(line) and not message.search(line):
            if not is_its_own:
                break
            is_named = True
        lines.append(line)
    # The second reading joins the frames that were wrapped.
    readings = (joint.join(reversed(lines)) for joint in ("\n", ""))
    return [f"{frame[1]}:{frame[2]}" for reading in readings for frame in _FRAME.finditer(reading)]


def _ends_another_traceback(line: str) -> bool:
    return bool(_ERROR.search(line)) and "except " not in line
