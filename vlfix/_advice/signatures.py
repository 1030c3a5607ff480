"""Finds the faults whose error texts stand in a log."""

import itertools
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import TextIO

from vlfix._advice import logs
from vlfix._engine import registry
from vlfix._engine.records import ErrorPattern, Fault

_VARYING = re.compile(
    r"(?P<dtype>\b(?:torch\.b?float\d+|BFloat16|Float)\b)"
    r"|(?P<size>(?<![A-Za-wyz_\d])\d+)|(?P<digit>\d+)|(?P<words>\.\.\.)|(?P<gap> )|(?P<stop>[:,])|(?P<other>.)"
)
_PATTERNS = {
    "dtype": rf"(?:[\w.:]{logs.BREAK})+",
    "size": rf"((?:\d{logs.BREAK}){{1,18}})",
    "digit": rf"(?:\d{logs.BREAK})+",
    "words": r"(?s:.{0,300}?)",
    "gap": logs.GAP,
    "stop": f"[:,]?{logs.BREAK}",  # releases move them about
}
_TWO_NUMBERS = re.compile(r"[^\d\n]{1,20}(\d{1,18})[^\d\n]{1,20}(\d{1,18})")
_TRIES = 16
"""From each end of a passage, so that a message that fills the log is not weighed a million times."""


@dataclass(frozen=True)
class MatchedFault:
    fault: Fault
    line: str
    is_an_error: bool
    evidence: int
    """From the places and sizes that fit."""
    lacks_a_traceback: bool
    """Other causes print this text too, and there were no frames to tell them apart."""


class _Finder:
    def __init__(self, fault: Fault, signature: ErrorPattern) -> None:
        self.fault, self.signature = fault, signature
        text = signature.text.removeprefix("...")
        parts = [(part.lastgroup or "", part[0]) for part in _VARYING.finditer(text)]
        self.pattern = re.compile("".join(_PATTERNS.get(kind) or re.escape(part) + logs.BREAK for kind, part in parts))
        fixed = "".join(part if kind == "other" else " " for kind, part in parts)
        self.anchor = max(fixed.split(), key=len)

    def weigh(self, text: str, found: re.Match[str]) -> MatchedFault | None:
        signature = self.signature
        has_places = signature.inside or signature.near or signature.outside
        frames = " ".join(logs.frames_before(text, found.start(), self.pattern)) if has_places else ""
        is_inside, is_near = (any(word in frames for word in words) for words in (signature.inside, signature.near))
        if signature.inside and not is_inside and (frames or signature.needs_a_traceback):
            return None
        following = _TWO_NUMBERS.match(text, found.end())
        if signature.unless and following and signature.unless(*map(int, following.groups())):
            return None
        if any(word in frames for word in signature.outside):
            return None
        return MatchedFault(
            self.fault,
            " ".join(re.sub(logs.GAP, " ", found[0]).split()),
            is_an_error=logs.is_an_error(text, found.start()),
            evidence=2 * is_near + is_inside + bool(signature.sizes),
            lacks_a_traceback=bool(signature.inside) and not frames,
        )

    def search(self, text: str, unwrapped: str, start: int) -> Iterator[tuple[int, MatchedFault]]:
        if self.anchor not in unwrapped:
            return
        fits = self.signature.sizes or (lambda *_: True)
        matches = self.pattern.finditer(text, start)
        fitting = [found for found in matches if fits(*(int(size.replace("\n", "")) for size in found.groups()))]
        for found in fitting[:_TRIES] + fitting[_TRIES:][-_TRIES:]:
            if match := self.weigh(text, found):
                yield logs.line_start(text, found.start()), match


def faults_in(log: TextIO, installed: Container[str] = ()) -> list[MatchedFault]:
    """Returns the matches: errors before warnings, then the log's first, since later ones tend to follow from it.

    Among the faults that fit one line, those of the installed releases come first, and then the evidence decides.
    """
    finders = [
        _Finder(fault, each if isinstance(each, ErrorPattern) else ErrorPattern(each))
        for fault in registry.faults()
        for each in fault.errors
    ]
    best: dict[str, tuple[tuple[int, ...], MatchedFault]] = {}
    for number, (text, start) in enumerate(logs.passages(log)):
        unwrapped = text[start:].replace("\n", "")
        for place, match in itertools.chain.from_iterable(finder.search(text, unwrapped, start) for finder in finders):
            name = match.fault.id
            is_unlikely = (match.lacks_a_traceback, name not in installed, -match.evidence, not match.fault.stock_runs)
            rank = (not match.is_an_error, number, place, *is_unlikely)
            if name not in best or rank < best[name][0]:
                best[name] = rank, match
    return [match for _, match in sorted(best.values(), key=lambda pair: pair[0])]
