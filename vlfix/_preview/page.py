"""Shows rows in a terminal, in a notebook and as a page. A row's text is only ever text in them."""

import base64
import html
import os
import re
from dataclasses import dataclass
from pathlib import Path

from vlfix._preview.findings import Medium, Piece, ShownRow

_STYLE = """
.vlfix {font: 14px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 60em; padding: .5em 1em}
.vlfix section {border-top: 1px solid #d1d9e0; padding: .6em 0}
.vlfix h3 {font-size: 1em; margin: 0 0 .4em}
.vlfix figure {display: inline-block; margin: 0 1em .5em 0; vertical-align: top}
.vlfix img {display: inline; max-height: 112px; margin-right: 2px; border: 1px solid #d1d9e0}
.vlfix figcaption, .vlfix li {color: #59636e}
.vlfix pre {white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f8fa; color: inherit; padding: .6em}
.vlfix mark {background: #aceebb; color: inherit; text-decoration: underline}
.vlfix .folded {color: #0550ae; font-weight: 600}
.vlfix .problem {color: #b3202b; margin: .3em 0}
"""


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _heading(row: ShownRow) -> str:
    counts = f": {row.tokens} tokens" if row.tokens else ""
    return f"Row {row.number}{counts}" + (f", {row.trained_tokens} trained" if row.trained_tokens else "")


def _figure(medium: Medium) -> str:
    sources = (base64.b64encode(file).decode() for file in medium.thumbnails)
    images = "".join(f'<img alt="{medium.kind}" src="data:image/jpeg;base64,{source}">' for source in sources)
    return f"<figure>{images}<figcaption>{medium}</figcaption></figure>"


def _marked_up(piece: Piece) -> str:
    text = f'<span class="folded">{_escaped(piece.text)}</span>' if piece.is_folded else _escaped(piece.text)
    return f"<mark>{text}</mark>" if piece.is_trained else text


@dataclass(frozen=True, repr=False)
class Preview:
    rows: list[ShownRow]
    unseen: list[str]
    """What it could not see."""

    def __repr__(self) -> str:
        return f"<vlfix preview of {len(self.rows)} rows>"

    def __str__(self) -> str:
        lines = ["Rows as the model gets them. Trained tokens stand between ⟦ and ⟧."]
        for row in self.rows:
            lines += ["", _heading(row), *(f"  {medium}" for medium in row.media)]
            lines += [f"  Problem: {row.problem}"] if row.problem else []
            for pieces in row.sequences:
                text = "".join(f"⟦{piece.text}⟧" if piece.is_trained else piece.text for piece in pieces)
                lines += [f"  | {line}" for line in text.replace("⟧⟦", "").split("\n")]
        lines += ["", "Not seen:", *(f"  {what}" for what in self.unseen)] if self.unseen else []
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        parts = ["<p>Rows as the model gets them. <mark>Trained tokens</mark> are marked.</p>"]
        for row in self.rows:
            parts += [f"<section><h3>{_heading(row)}</h3>", *map(_figure, row.media)]
            parts += [f'<p class="problem">Problem: {_escaped(row.problem)}</p>'] if row.problem else []
            parts += [*(f"<pre>{''.join(map(_marked_up, pieces))}</pre>" for pieces in row.sequences), "</section>"]
        if self.unseen:
            items = "".join(f"<li>{_escaped(what)}</li>" for what in self.unseen)
            parts.append(f"<section><h3>Not seen</h3><ul>{items}</ul></section>")
        # Notebooks would typeset whatever stands between two dollar signs.
        return f'<style>{_STYLE}</style><div class="vlfix tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one page, which holds its images and loads nothing."""
        policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
        head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        page = f'<!doctype html><html lang="en">{head}<title>vlfix preview</title>{self._repr_html_()}</html>\n'
        Path(path).expanduser().write_text(page, encoding="utf-8")
