"""The pieces of Markdown that the generated pages share."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

NOTICE = "<!-- Written by `make docs`. Edit the records or `matrix/pages`, not this page. -->"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def filled(path: Path, **blocks: str) -> str:
    """The page, with the text between each `<!-- name -->` and `<!-- end -->` replaced."""
    pattern = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}{blocks[match[2]]}\n{match[3]}", path.read_text())
