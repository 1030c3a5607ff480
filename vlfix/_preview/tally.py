"""What a scan has found. Only its problems grow with the dataset."""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass, field

from vlfix._preview.findings import ShownRow
from vlfix._preview.page import printable

_LONGEST_KEPT, _PROBLEMS_PRINTED = 5, 20


@dataclass(frozen=True)
class Problem:
    row: int
    cause: str


@dataclass
class Spread:
    counts: Counter[int] = field(default_factory=Counter)
    """How often each value was met."""

    def at(self, share: float) -> int:
        """Returns the smallest value that at least this share of them do not exceed."""
        values, wanted = sorted(self.counts), share * self.counts.total()
        totals = itertools.accumulate(self.counts[value] for value in values)
        return next((value for value, total in zip(values, totals, strict=True) if total >= wanted), 0)

    def __str__(self) -> str:
        return f"least {self.at(0)}, median {self.at(0.5)}, 99% within {self.at(0.99)}, most {self.at(1)}"


@dataclass(repr=False)
class Scan:
    rows: int = 0
    """How many were read."""
    problems: list[Problem] = field(default_factory=list)
    tokens: Spread = field(default_factory=Spread)
    widths: Spread = field(default_factory=Spread)
    heights: Spread = field(default_factory=Spread)
    longest: list[tuple[int, int]] = field(default_factory=list)
    """The number and the tokens of each of the longest rows."""
    unseen: list[str] = field(default_factory=list)

    def add(self, row: ShownRow) -> None:
        self.rows += 1
        self.problems += [Problem(row.number, row.problem)] if row.problem else []
        self.unseen += [what for what in row.unseen if what not in self.unseen]
        for medium in row.media:
            self.widths.counts[medium.size[0]] += 1
            self.heights.counts[medium.size[1]] += 1
        if row.tokens:
            self.tokens.counts[row.tokens] += 1
            self.longest = heapq.nlargest(_LONGEST_KEPT, [*self.longest, (row.number, row.tokens)], lambda p: p[1])

    def __repr__(self) -> str:
        return f"<vlfix scan of {self.rows} rows, {len(self.problems)} with a problem>"

    def __str__(self) -> str:
        lines = [f"Read {self.rows:,} rows, and found {len(self.problems):,} with a problem."]
        lines += [f"  Row {problem.row}: {problem.cause}" for problem in self.problems[:_PROBLEMS_PRINTED]]
        lines += ["  The others are in `.problems`."] if len(self.problems) > _PROBLEMS_PRINTED else []
        spreads = {"Tokens": self.tokens, "Image widths": self.widths, "Image heights": self.heights}
        lines += [f"{name}: {spread}" for name, spread in spreads.items() if spread.counts]
        if self.longest:
            lines.append(f"Longest rows: {', '.join(f'{row} ({tokens} tokens)' for row, tokens in self.longest)}")
        lines += ["Not seen:", *(f"  {what}" for what in self.unseen)] if self.unseen else []
        return printable("\n".join(lines))
