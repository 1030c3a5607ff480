"""vlfix's M-RoPE rule against the stock `get_rope_index`, on a release where it replaces it."""

import functools
from collections.abc import Callable, Iterator

import torch

import vlfix
from vlfix._lab.families.parts import FIRST_WORD, IMAGE, OPEN
from vlfix._lab.models import build

from .measure import Row, ratio, row, seconds


def _timed(rows: int, scale: int = 1) -> Callable[[], float]:
    """Rows of 2,000 tokens and four images, or `scale` times both."""
    ids = torch.tensor([([FIRST_WORD] * 243 + [OPEN] + [IMAGE] * 256) * 4 * scale] * rows)
    grids = torch.tensor([[1, 32, 32]] * 4 * scale * rows)
    inputs = {
        "mm_token_type_ids": (ids == IMAGE).int(),
        "image_grid_thw": grids,
        "attention_mask": torch.ones_like(ids),
    }
    return functools.partial(seconds, functools.partial(build("qwen2_5_vl").model.get_rope_index, ids, **inputs))


def rope_index() -> Iterator[Row]:
    stock = _timed(64)  # the bound method keeps the stock function
    vlfix.apply()
    yield row(
        "get_rope_index on 64 rows of 2,000 tokens, patched over stock: time", ratio(_timed(64), stock, 15), "<= 1"
    )
    yield row("Patched, ten times the rows: time", ratio(_timed(640), _timed(64), 15), "about 10")
    yield row("Patched, rows ten times as long: time", ratio(_timed(64, 10), _timed(64), 15), "about 10")
