"""The docs' two images, as SVG."""

import itertools
from collections.abc import Sequence

from vlfix._lab.verdicts import CRASH, NOT_RUN, RIGHT, WRONG

from .. import plan
from ..cells import STOCK
from ..stacks import Stack, listed
from ..store import Evidence

_INFERRED = "right, inferred"
_COLOURS = {RIGHT: "#2b7bba", _INFERRED: "#9ecae1", CRASH: "#fdae3b", WRONG: "#b2182b", NOT_RUN: "#eeeeee"}


def _svg(width: int, height: int, parts: Sequence[str]) -> str:
    font = 'font-family="sans-serif" font-size="11"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    return "\n".join([opening, _box(0, 0, width, height, "white"), *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: object, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{text}</text>'


def heat_map(evidence: Evidence, fault_ids: Sequence[str]) -> str:
    """A column for each stack, oldest first, and a row for each fault."""
    stacks, with_vlfix = sorted(listed(), key=lambda stack: stack.order), plan.with_vlfix(evidence)

    def word(stack: Stack, fault_id: str, side: str) -> str:
        ran = plan.probe(evidence[stack], fault_id, side)
        cell = ran if side == STOCK else with_vlfix.get((stack, fault_id))
        verdict = cell.verdict if cell and plan.is_current(cell) else NOT_RUN
        return _INFERRED if verdict == RIGHT and not ran else verdict if verdict in _COLOURS else CRASH

    left, top, wide, tall = 140, 24, 4, 13
    panel, bottom = wide * len(stacks), top + tall * len(fault_ids)
    parts = [_text(left - 6, top + tall * row + 10, name, 'text-anchor="end"') for row, name in enumerate(fault_ids)]
    for index, (side, title) in enumerate((("stock", "Stock"), ("patched", "With vlfix"))):
        start = left + index * (panel + 20)
        parts.append(_text(start, 16, title, 'font-size="14" font-weight="bold"'))
        for row, name in enumerate(fault_ids):
            column = 0
            for verdict, run in itertools.groupby(word(stack, name, side) for stack in stacks):
                length = len(list(run))
                parts.append(_box(start + wide * column, top + tall * row, wide * length, tall - 1, _COLOURS[verdict]))
                column += length
        for column in range(0, len(stacks), 12):
            parts += [
                _box(start + wide * column, bottom, 1, 4, "black"),
                _text(start + wide * column, bottom + 15, stacks[column].transformers),
            ]
    for index, (verdict, colour) in enumerate(_COLOURS.items()):
        parts += [
            _box(left + 110 * index, bottom + 28, 11, 11, colour),
            _text(left + 110 * index + 15, bottom + 38, verdict),
        ]
    parts.append(_text(left - 6, bottom + 15, "transformers", 'text-anchor="end"'))
    return _svg(left + 2 * panel + 40, bottom + 48, parts)


def rewards(stock: Sequence[float], patched: Sequence[float]) -> str:
    left, top, width, height = 50, 16, 480, 200
    parts = [_text(left + width / 2, top + height + 32, "step"), _text(4, top - 4, "reward")]
    for reward in (0, 0.5, 1):
        y = top + height * (1 - reward)
        parts += [_box(left, y, width, 1, "#dddddd"), _text(left - 8, y + 4, reward, 'text-anchor="end"')]
    parts += [
        _text(left + width * step // len(stock), top + height + 16, step) for step in range(0, len(stock) + 1, 10)
    ]
    for label, curve, colour in (("stock", stock, "#b2182b"), ("with vlfix", patched, "#2166ac")):
        points = [
            f"{left + width * step / len(curve):.0f},{top + height * (1 - value):.0f}"
            for step, value in enumerate(curve, 1)
        ]
        parts.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(_text(left + width + 6, round(top + height * (1 - curve[-1])) + 4, label, f'fill="{colour}"'))
    return _svg(left + width + 70, top + height + 40, parts)
