"""A suite's pass is taken up again only while nothing that it reads has changed."""

import subprocess

import pytest

from matrix.passed import record_of


@pytest.mark.parametrize(
    ("name", "is_read"),
    [
        *((name, True) for name in ("vlfix/a.py", "matrix/results/a.jsonl", "tests/support/a.py", "tests/test_own.py")),
        *((name, False) for name in ("README.md", "docs/heatmap.svg", "tests/test_other.py")),
    ],
)
def test_which_edits_make_a_suite_run_again(tmp_path, name, is_read):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    records = set()
    for text in ("before", "after"):
        path.write_text(text)
        records.add(record_of("a suite", ["tests/test_own.py"], tmp_path))
    assert len(records) == 1 + is_read
    assert record_of("on another stack", ["tests/test_own.py"], tmp_path) not in records
