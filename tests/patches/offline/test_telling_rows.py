"""Arrow finds the one row with media inside its messages, as reading every row would."""

import pytest

pytest.importorskip("datasets")

import datasets
from hypothesis import given, settings
from hypothesis import strategies as st

from vlfix._seams.trainers.columns import inline_media, telling_rows

PARTS = [{"type": "image"}, {"type": "text", "text": '"image": 1'}, {"type": "image", "image": None}]
MEDIA = [
    {"type": "image", "url": "a"},
    {"type": "image_url", "image_url": {"url": "b"}},
    {"type": "video", "path": "c"},
]
turns = st.lists(st.lists(st.sampled_from(PARTS * 6 + MEDIA), max_size=2), min_size=1, max_size=2)


@settings(max_examples=30)
@given(st.lists(turns, min_size=1, max_size=8), st.booleans())
def test_the_first_row_with_a_source_is_found(rows, is_json):
    talks = [[{"role": "user", "content": parts} for parts in row] for row in rows]
    options = {"on_mixed_types": "use_json"} if is_json and hasattr(datasets, "Json") else {}
    stored = datasets.Dataset.from_dict({"messages": talks, "number": range(len(talks))}, **options)
    stored = stored.select(range(len(talks) - 1, -1, -1))
    right = [row["number"] for row in stored if inline_media(row["messages"])][:1]
    assert [row["number"] for row in telling_rows(stored, ["messages"], reads_all_turns=True)] == right
